"""Runs blocking calls for coroutines."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar

from tensorway import _native
from tensorway._devices import placement
from tensorway._errors import DeadlineError

_T = TypeVar("_T")

Lane: TypeAlias = Literal["async", "room", "versions", "groups"]
"""Calls that wait for others have threads of their own, or they could keep those from running."""

# The threads mostly wait, so there are enough for healthy peers beside some frozen ones. The
# loop's own executor is not used, because the program's work could fill it.
_MAX_THREADS = 64


@functools.cache
def _executor(lane: Lane) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, f"tensorway-{lane}")


os.register_at_fork(after_in_child=_executor.cache_clear)


async def run(
    call: Callable[[float, _native.Cancel], _T], timeout: float, lane: Lane = "async"
) -> _T:
    """Runs ``call(time left, cancel)`` on a thread. However this ends, the call has ended."""
    cancel, ends = _native.Cancel(), time.monotonic() + timeout
    context = placement.context()
    submit = _executor(lane).submit
    running = submit(lambda: context.run(call, max(0, ends - time.monotonic()), cancel))
    waiter = asyncio.wrap_future(running)
    try:
        await asyncio.wait([waiter], timeout=min(timeout, 1e9))
        if running.cancel():
            raise DeadlineError(f"timed out after {timeout:g}s behind {_MAX_THREADS} other calls")
        return await asyncio.shield(waiter)
    except BaseException as error:
        cancel.set()
        if not running.cancel():
            while isinstance(error, asyncio.CancelledError) and not waiter.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([waiter])
            # Waits only if the coroutine is being closed, and so cannot await.
            running.exception()
        if not waiter.cancel() and not waiter.cancelled():
            waiter.exception()  # Or asyncio would log it as never retrieved.
        raise
