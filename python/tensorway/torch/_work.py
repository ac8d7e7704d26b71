"""torch's handle on a call in the background, and the threads that complete its future."""

import atexit
import collections
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tensorway._collective.work import Work as Call
from tensorway._compat.torch.distributed import HAS_PYTHON_BACKENDS
from tensorway._errors import Error
from tensorway.torch._errors import for_torch

# A thread with nothing to complete ends after this many seconds.
_IDLE_TIMEOUT = 5.0
# How many seconds the interpreter's exit waits for a future's callbacks.
_EXIT_TIMEOUT = 5.0


class Work(dist.Work):
    """`call` is `None` if there is nothing left to wait for."""

    def __init__(
        self, call: Call | None, outputs: list[torch.Tensor], queue: "CompletionQueue | None"
    ) -> None:
        super().__init__()
        self._call, self._outputs, self._queue = call, outputs, queue
        self._future: torch.futures.Future[Any] | None = None

    def _finish(self, timeout: timedelta | None = None) -> int | None:
        try:
            return None if self._call is None else self._call.wait(timeout)
        except Error as error:
            raise for_torch(error) from None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To torch, zero means no limit.
        self._finish(timeout if timeout and timeout.days >= 0 else None)
        return True

    def is_completed(self) -> bool:
        return self._call is None or self._call.is_completed()

    def source_rank(self) -> int:
        sender = self._finish()
        if sender is None:
            raise ValueError("only a receive has a source rank")
        return sender

    _source_rank = source_rank

    def exception(self) -> Exception | None:
        return self.block() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self._finish()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            # So that torch orders what a callback queues on a GPU before what waits for it.
            gpus = {output.device for output in self._outputs if output.is_cuda or output.is_xpu}
            self._future = torch.futures.Future(devices=list(gpus))
            # Messages end in any order, so each gets a queue of its own.
            (self._queue or CompletionQueue(idle_timeout=0)).add(self)
        if HAS_PYTHON_BACKENDS:
            return self._future
        # An older torch's C++ code, such as DDP's, would take the error for the result. It does see
        # one that a callback raises, which becomes a RuntimeError with the same message.
        return self._future.then(lambda done: done.value())

    def block(self) -> Exception | None:
        """Waits for the call, and gives its error."""
        try:
            self._finish()
        except Exception as error:
            return error
        return None

    def complete(self, error: Exception | None) -> None:
        """Completes the future, which runs its callbacks."""
        assert self._future is not None
        if error is None:
            self._future.set_result(self._outputs)
        else:
            self._future.set_exception(error)


def report_failures() -> None:
    """Has ``is_success`` and ``exception`` see the errors of our calls.

    torch gives the caller a C++ wrapper of a `Work`. It forwards `result` to Python, but answers
    these two from a field that Python cannot set. Other backends keep their own answers.
    """
    if not HAS_PYTHON_BACKENDS:
        return  # The caller has our own `Work`.
    exception, is_success = dist.Work.exception, dist.Work.is_success

    def failure(work: dist.Work) -> Error | None:
        try:
            if work.is_completed():
                work.result()
        except Exception as error:
            return error if isinstance(error, Error) else None
        return None

    dist.Work.exception = lambda self: failure(self) or exception(self)  # type: ignore[method-assign]
    dist.Work.is_success = lambda self: not failure(self) and is_success(self)  # type: ignore[method-assign]


class CompletionQueue:
    """Completes futures in order, on a Python thread, since no Rust thread may take the GIL."""

    def __init__(self, idle_timeout: float = _IDLE_TIMEOUT) -> None:
        self._idle_timeout = idle_timeout
        self._waiting: collections.deque[Work] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._in_torch = threading.Lock()
        self._is_stopped = False
        _queues.add(self)

    def add(self, work: Work) -> None:
        # A callback may wait for a collective of its own, as PowerSGD's do.
        if self._is_stopped or threading.current_thread() is self._thread:
            work.complete(work.block())
            return
        with self._changed:
            self._waiting.append(work)
            self._changed.notify()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="tensorway-futures", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        while work := self._next():
            error = work.block()
            with self._in_torch:
                work.complete(error)
                del work, error

    def _next(self) -> Work | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting, self._idle_timeout):
                return self._waiting.popleft()
            self._thread = None
            return None

    def stop(self) -> None:
        """Keeps the thread out of torch, where the interpreter's exit would abort the process."""
        self._is_stopped = True
        self._in_torch.acquire(timeout=_EXIT_TIMEOUT)


_queues: weakref.WeakSet[CompletionQueue] = weakref.WeakSet()


@atexit.register
def _stop_queues() -> None:
    for queue in list(_queues):
        queue.stop()
