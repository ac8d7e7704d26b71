"""Runs blocking calls for coroutines, so that those which wait for one peer hold up no others.

Calls queue by the peers that they need, and each queue gets a few threads. A call that has run for
a while no longer counts against the limit on all threads. Once there are many such, the queues of
peers that do not answer get no more. So threads grow with frozen peers, and not with calls.

The threads are daemons, since an executor's would keep the process from exiting.
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from tensorway import _native
from tensorway._devices import placement
from tensorway._errors import CapacityError, DeadlineError
from tensorway._runtime import shutdown

_T = TypeVar("_T")
_Key: TypeAlias = tuple[Hashable, frozenset[bytes]]
"""A lane, and the ids of some peers."""

_PER_QUEUE = 16
_AT_ONCE = 64
# The seconds after which a call is taken to be waiting. By then it knows which peer is silent.
_SLOW = 0.15
_IDLE_THREAD_LIFE = 10


@dataclass(eq=False)
class _Job:
    call: Callable[[], object]
    cancel: _native.Cancel
    key: _Key
    future: "Future[Any]" = field(default_factory=Future)


@dataclass
class _Queue:
    waiting: dict[_Job, None] = field(default_factory=dict)
    running: int = 0


class _Scheduler:
    def __init__(self) -> None:
        # The garbage collector may close a coroutine, and so withdraw its job, at any point.
        self._lock = threading.RLock()
        self._queues: dict[_Key, _Queue] = {}
        self._running: set[_Job] = set()
        self._recent: dict[_Job, float] = {}
        """The running jobs that count against `_AT_ONCE`, each with its start."""
        self._silent: set[bytes] = set()
        self._ready: SimpleQueue[_Job] = SimpleQueue()
        self._idle_threads = 0
        self._has_timer = False

    def submit(self, job: _Job) -> None:
        with self._lock:
            queue = self._queues.setdefault(job.key, _Queue())
            queue.waiting[job] = None
            if not self._start_next(job.key) and not self._has_timer:
                self._has_timer = _spawn(self._run_timer)

    def withdraw(self, job: _Job) -> bool:
        """Says whether the job will never start."""
        with self._lock:
            if not job.future.cancel():
                return False
            if queue := self._queues.get(job.key):
                queue.waiting.pop(job, None)
                self._drop_if_empty(job.key)
            return True

    def _drop_if_empty(self, key: _Key) -> None:
        if (queue := self._queues.get(key)) and not queue.waiting and not queue.running:
            del self._queues[key]

    def _start_next(self, key: _Key) -> bool:
        queue, peers = self._queues.get(key), key[1]
        if not queue or not queue.waiting or len(self._recent) >= _AT_ONCE:
            return False
        if peers and queue.running >= _PER_QUEUE:
            return False
        if len(self._running) >= _AT_ONCE and not self._silent.isdisjoint(peers):
            return False
        job = next(iter(queue.waiting))
        if self._idle_threads:
            self._idle_threads -= 1
        elif not _spawn(self._work):
            if not self._running and job.future.set_running_or_notify_cancel():
                del queue.waiting[job]
                self._drop_if_empty(key)
                job.future.set_exception(CapacityError("cannot start a thread for an async call"))
            return False
        del queue.waiting[job]
        job.future.set_running_or_notify_cancel()
        queue.running += 1
        self._running.add(job)
        self._recent[job] = time.monotonic()
        self._queues[key] = self._queues.pop(key)  # The queues take turns.
        self._ready.put(job)
        return True

    def _start_all(self) -> None:
        keys = list(self._queues)
        while keys and len(self._recent) < _AT_ONCE:
            keys = list(filter(self._start_next, keys))

    def _work(self) -> None:
        while True:
            try:
                self._run(self._ready.get(timeout=_IDLE_THREAD_LIFE))
            except Empty:
                with self._lock:
                    if self._idle_threads:
                        self._idle_threads -= 1
                        return

    def _run(self, job: _Job) -> None:
        try:
            job.future.set_result(job.call())
        except BaseException as error:
            job.future.set_exception(error)
        with self._lock:
            self._idle_threads += 1
            self._running.remove(job)
            self._recent.pop(job, None)
            self._queues[job.key].running -= 1
            self._drop_if_empty(job.key)
            self._start_all()
        del job  # An error's traceback holds this frame, and the job holds the error.

    def _run_timer(self) -> None:
        """Runs for as long as any job is queued."""
        while True:
            time.sleep(_SLOW / 3)
            with self._lock:
                since = time.monotonic() - _SLOW
                self._recent = {job: at for job, at in self._recent.items() if at > since}
                self._silent = {peer for job in self._running for peer in job.cancel.silent_peers()}
                self._start_all()
                if not any(queue.waiting for queue in list(self._queues.values())):
                    self._has_timer, self._silent = False, set()
                    return


def _spawn(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="tensorway-async", daemon=True).start()
    except RuntimeError:
        return False
    return True


_scheduler = _Scheduler()


def _forget() -> None:
    global _scheduler
    _scheduler = _Scheduler()


os.register_at_fork(after_in_child=_forget)


async def run(
    call: Callable[[float, _native.Cancel], _T],
    timeout: float,
    lane: Hashable = None,
    sources: Iterable[_native.Ticket] = (),
) -> _T:
    """Runs ``call(time left, cancel)`` on a thread. However this ends, the call has ended.

    Args:
        lane: Part of the queue's key, so that calls which wait for one event block no others.
        sources: Tickets of the processes that the call needs. Without any, it has no queue.
    """
    cancel, ends, scheduler = _native.Cancel(), time.monotonic() + timeout, _scheduler
    context, peers = placement.context(), {ticket.source_id: ticket for ticket in sources}
    context.run(shutdown.caller.set, threading.current_thread())
    job = _Job(
        lambda: context.run(call, max(0, ends - time.monotonic()), cancel),
        cancel,
        (lane, frozenset(peers)),
    )
    waiter: asyncio.Future[_T] = asyncio.wrap_future(job.future)
    try:
        scheduler.submit(job)
        await asyncio.wait([waiter], timeout=min(timeout, 1e9))
        if scheduler.withdraw(job):
            whom = ", ".join(str(ticket).rpartition(" from ")[2] for ticket in peers.values())
            behind = f"earlier calls that {whom} has not answered" if whom else "other calls"
            raise DeadlineError(f"timed out after {timeout:g}s behind {behind}")
        return await asyncio.shield(waiter)
    except BaseException as error:
        cancel.set()
        # At the process's end, and in a forked child, the thread would never answer.
        if sys.is_finalizing() or scheduler is not _scheduler:
            raise
        if not scheduler.withdraw(job):
            while isinstance(error, asyncio.CancelledError) and not waiter.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([waiter])
            # Waits only if the coroutine is being closed, and so cannot await.
            job.future.exception()
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            if not waiter.cancel() and not waiter.cancelled():
                waiter.exception()  # Otherwise asyncio would log it as never retrieved.
        raise
