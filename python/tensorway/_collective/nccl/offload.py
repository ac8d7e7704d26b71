"""Hands collectives on CUDA tensors to NCCL, where every rank has a GPU of its own.

The group still compares the ranks' calls, keeps their order and watches for failures. When every
rank has submitted a call, the group pauses, and a thread here runs the call through NCCL.
"""

import atexit
import collections
import contextlib
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from tensorway import _native
from tensorway._errors import CapacityError, Error

if TYPE_CHECKING:
    from tensorway._collective.nccl.communicator import Communicator
    from tensorway._collective.nccl.plan import Plan

# A thread with no call to run ends after this many seconds.
_IDLE_TIMEOUT = 5.0
# How many seconds a failed call waits for NCCL to stop using its tensors.
_ABORT_TIMEOUT = 10.0


class NcclOffload:
    """One for each group. It imports nothing until a call has a tensor on a device."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size, self._pid = rank, size, os.getpid()
        self._communicator: Communicator | None = None
        self._pending: collections.deque[OffloadedWork] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._group: _native.Group | None = None

    def plan(self, kind: str, out: Any, tensor: Any, op: Any, root: Any) -> "Plan | None":
        """`None` if the call is to be staged. The group has read the arguments already."""
        if (
            self._size == 1
            or self._is_closed
            or (self._communicator and self._communicator.fallback_reason)
        ):
            return None
        from tensorway._collective.nccl import communicator, plan

        found = plan.make(kind, out, tensor, op, root, self._rank, self._size)
        with self._changed:
            if found and not self._communicator:
                self._communicator = communicator.Communicator(self._rank, self._size, found.device)
                _in_use.add(self)
                weakref.finalize(
                    self, _close_communicator, self._communicator, self._pid
                ).atexit = False
        return (
            found
            if found and self._communicator and self._communicator.device == found.device
            else None
        )

    def submit(
        self, group: _native.Group, work: _native.Work, plan: "Plan", in_background: bool
    ) -> "OffloadedWork | None":
        assert self._communicator is not None
        self._group, offloaded = group, OffloadedWork(group, work, plan, self._communicator)
        with self._changed:
            self._pending.append(offloaded)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(None, self._run, "tensorway-nccl", daemon=True)
                self._thread.start()
        if in_background:
            return offloaded
        try:
            offloaded.wait(None, None)
        except BaseException:
            if not offloaded.is_done():
                group.abort("it was interrupted")
                with contextlib.suppress(Error):
                    offloaded.wait(None, None)
            raise
        return None

    def _run(self) -> None:
        while offloaded := self._next():
            offloaded.run()
            del offloaded

    def _next(self) -> "OffloadedWork | None":
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._is_closed, _IDLE_TIMEOUT)
            if self._pending:
                return self._pending.popleft()
            self._thread = None
            return None

    def close(self) -> None:
        if self._communicator is None or self._pid != os.getpid():
            return
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify()
        self._communicator.close()
        if thread and thread is not threading.current_thread():
            thread.join(_ABORT_TIMEOUT)

    def leave(self) -> None:
        """Closes the group first, which ends any call that is within NCCL."""
        if self._group and self._pid == os.getpid():
            self._group.close()
        self.close()


class OffloadedWork:
    """Wraps a `_native.Work`, and fails only once NCCL has stopped."""

    def __init__(
        self, group: _native.Group, work: _native.Work, plan: "Plan", communicator: "Communicator"
    ) -> None:
        self._work, self._communicator = work, communicator
        self._arguments: tuple[_native.Group, Plan] | None = group, plan
        self._in_nccl = threading.Lock()
        self._lacks_memory = False

    def run(self) -> None:
        assert self._arguments is not None
        (group, plan), self._arguments = self._arguments, None
        if not self._work.wait_for_turn():
            return
        try:
            with self._in_nccl:
                self._communicator.execute(plan, group, self._work.is_done)
                # This drops our references to the tensors before the caller resumes.
                del plan
        except Exception as error:
            self._lacks_memory = isinstance(error, sys.modules["torch"].OutOfMemoryError)
            group.abort(f"NCCL failed: {error}")
            self._communicator.abort()
        else:
            self._work.end_turn(self._communicator.fallback_reason)

    def is_done(self) -> bool:
        return self._work.is_done() and not self._in_nccl.locked()

    def wait(self, timeout: float | None, cancel: _native.Cancel | None) -> int | None:
        try:
            return self._work.wait(timeout, cancel)
        except BaseException as error:
            if self._work.is_done() and self._has_failed():
                # The thread may be stuck within NCCL, waiting for a rank that has died.
                self._communicator.abort()
                if self._in_nccl.acquire(timeout=_ABORT_TIMEOUT):
                    self._in_nccl.release()
            if self._lacks_memory and isinstance(error, Error):
                full = CapacityError(*error.args)
                full.__dict__.update(error.__dict__)
                raise full from None
            raise

    def _has_failed(self) -> bool:
        try:
            self._work.wait(0, None)
        except Error:
            return True
        return False


def _close_communicator(communicator: "Communicator", pid: int) -> None:
    if pid == os.getpid():
        communicator.close()


_in_use: weakref.WeakSet[NcclOffload] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """At exit Python kills daemon threads, and killing one inside torch aborts the process."""
    for offload in list(_in_use):
        offload.leave()
