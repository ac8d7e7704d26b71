"""Carries out the core's copies for a device that it cannot drive by itself, through torch."""

import atexit
import ctypes
import os
import select
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tensorway import _native
from tensorway._compat.torch.tensors import copy_each

if TYPE_CHECKING:
    from tensorway._native import _Move, _Side

_POLL_MS = 1
# Shorter tensors are gathered on the device, and cross to or from the host in one copy.
_SMALL = 128 << 10
_EXIT_WAIT = 5


class KeepAlive(NamedTuple):
    storage: torch.UntypedStorage
    event: Any
    """The event that must complete before the bytes are read or written."""


def on_stream(device: torch.device, stream: Any) -> Any:
    """A context in which torch uses `stream`. It is for threads of our own, whose device it sets.

    Leaving torch's context selects the device from before. In a new thread that is the first, and
    selecting it makes a CUDA context there, with hundreds of MiB of another rank's memory.
    """
    module = torch.get_device_module(device)
    module.set_device(device.index)
    return module.stream(stream)


def start(jobs: _native.Device, device: torch.device) -> None:
    module, busy, pid = torch.get_device_module(device), threading.Lock(), os.getpid()
    copier = _Copier(device, module.Stream(device))

    def work() -> None:
        module.set_device(device.index)  # Or querying an event would initialize device 0.
        poller, waiting = select.poll(), list[_native.Job]()
        poller.register(jobs, select.POLLIN)
        while True:
            poller.poll(_POLL_MS if waiting else None)
            with busy:
                waiting = [job for job in waiting + jobs.take_jobs() if not copier.attempt(job)]

    threading.Thread(target=work, name=f"tensorway-{device}", daemon=True).start()
    # At exit Python kills daemon threads, and killing one inside torch aborts the process.
    atexit.register(lambda: os.getpid() != pid or busy.acquire(timeout=_EXIT_WAIT))


class _Copier(NamedTuple):
    device: torch.device
    stream: Any

    def attempt(self, job: _native.Job) -> bool:
        """Carries out a job unless it has to wait. Says whether it is over."""
        try:
            if not all(holder.event.query() for holder in job.awaited() or ()):
                return False
        except Exception as error:
            failure = error

            def fail(moves: object) -> None:
                raise failure

            job.run(fail)
        else:
            job.run(self._copy)
        return True

    def _copy(self, moves: "list[_Move]") -> None:
        try:
            with on_stream(self.device, self.stream):
                for group in _groups(moves):
                    self._start(group)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        finally:
            self.stream.synchronize()

    def _start(self, group: "list[_Move]") -> None:
        to, source, size = group[0]
        if len(group) == 1:
            self._view(to, size).copy_(self._view(source, size), non_blocking=True)
            return
        lens = [size[0] for *_, size in group]
        host = self._view(source if to[0] else to, (sum(lens), 1))
        if to[0] is None:
            parts = [self._view(source, size) for _, source, size in group]
            host.copy_(torch.cat(parts), non_blocking=True)
        else:
            parts = [self._view(to, size) for to, _, size in group]
            arrived = host.to(self.device, non_blocking=True)
            copy_each(parts, list(torch.split(arrived, lens)))

    def _view(self, side: "_Side", size: tuple[int, int]) -> torch.Tensor:
        (holder, address, step), (run, count) = side, size
        shape, strides = ((run,), (1,)) if count == 1 else ((count, run), (step, 1))
        extent = step * (count - 1) + run
        if holder is None:
            memory = (ctypes.c_char * extent).from_address(address)
            return torch.frombuffer(memory, dtype=torch.uint8).as_strided(shape, strides)
        offset = address - holder.storage.data_ptr()
        # Without this check, `set_` would enlarge a storage that has been freed.
        if not 0 <= offset <= holder.storage.nbytes() - extent:
            raise ValueError("a tensor's storage was freed")
        view = torch.empty(0, dtype=torch.uint8, device=self.device)
        return view.set_(holder.storage, offset, shape, strides)


def _groups(moves: "list[_Move]") -> "Iterator[list[_Move]]":
    """Single copies, and runs of small ones whose bytes lie end to end on the host."""
    group: list[_Move] = []
    end = None
    for move in moves:
        to, source, (run, count) = move
        host = to if to[0] is None else source if source[0] is None else None
        start = host[1] if host and count == 1 and run < _SMALL else None
        if group and (start is None or start != end):
            yield group
            group = []
        group.append(move)
        end = None if start is None else start + run
    if group:
        yield group
