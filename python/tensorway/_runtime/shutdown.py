"""Lets the process exit promptly and cleanly while other threads are inside Tensorway.

Python first joins the executors' threads and all others that are no daemons, then runs the `atexit`
functions, and then ends each remaining thread wherever it next asks for the GIL. If that is inside
torch, or in Python code that Rust has called, the process aborts.
"""

import atexit
import contextlib
import contextvars
import importlib
import logging
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

from tensorway import _native

caller: contextvars.ContextVar[threading.Thread] = contextvars.ContextVar("caller")
"""The thread that awaits a call which another thread runs."""

# How long the exit waits for a thread that is still running our code, and for any other.
_OUR_THREADS_TIMEOUT, _OTHER_THREADS_TIMEOUT = 2.0, 0.1
_PACKAGE = f"{Path(__file__).parent}/"


def _give_up_in_executor() -> None:
    """Ends a stalled call that only its executor keeps the exiting process waiting for."""
    executors = sys.modules["concurrent.futures.thread"]._threads_queues
    others = (t for t in threading.enumerate() if t is not threading.main_thread())
    if caller.get(threading.current_thread()) in executors and all(
        thread.daemon or thread in executors for thread in others
    ):
        message = "the process is exiting, so a call that was waiting in an executor is given up"
        logging.getLogger("tensorway").warning(message)
        raise SystemExit(message)


def _is_ours(frame: FrameType) -> bool:
    return any(f.f_code.co_filename.startswith(_PACKAGE) for f, _ in traceback.walk_stack(frame))


def _is_runnable(thread: threading.Thread) -> bool:
    try:
        stat = Path(f"/proc/self/task/{thread.native_id}/stat").read_text()
    except OSError:
        return False
    return stat.rpartition(") ")[2].startswith(("R", "D"))


def _stop_other_threads() -> None:
    """Has every other thread stop at its next call into Rust, and waits until all are idle."""
    _native.stop_other_threads()
    started, before = time.monotonic(), dict[int | None, object]()
    while threading.active_count() > 1:
        others = [t for t in threading.enumerate() if t is not threading.current_thread()]
        runnable = set(filter(_is_runnable, others))
        frames, timeout = sys._current_frames(), 0.0
        for thread in others:
            if frame := frames.get(thread.ident or 0):
                place = frame, frame.f_lasti
                if before.get(thread.ident) != place or thread in runnable:
                    timeout = max(
                        timeout, _OUR_THREADS_TIMEOUT if _is_ours(frame) else _OTHER_THREADS_TIMEOUT
                    )
                before[thread.ident] = place
        if time.monotonic() - started >= timeout:
            return
        time.sleep(0.002)


class _LastHook:
    """Acts when `atexit` drops it, which is after all of that module's functions have run. Any
    of those may still need a daemon thread to finish its call."""

    armed = False

    def __call__(self) -> None:
        # A program that runs the exit functions by hand may carry on afterwards.
        self.armed = sys._getframe().f_back is None

    def __del__(self) -> None:
        if self.armed:
            _stop_other_threads()


def install() -> None:
    atexit.register(_LastHook())
    with contextlib.suppress(RuntimeError):  # The process is exiting already.
        # These hooks run newest first, and ours must come before the one that joins the executors.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(_native.begin_exit, _give_up_in_executor)  # type: ignore[attr-defined]
