"""What the readers of direct refs and of ordinary objects need to know of `ray.get` and `await`."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorway._compat.ray import hooks

POLL_SECONDS = 1
"""With no time at all, ``ray.get(ref, timeout=0)`` could never return a value that is ready."""


class Get(NamedTuple):
    timeout: float | None
    use_object_store: bool
    started: float


class _Thread(threading.local):
    get = Get(None, False, 0)
    is_rays = False


_thread = _Thread()


def current() -> Get:
    """The `ray.get` that this thread is in."""
    return _thread.get


def is_on_event_thread() -> bool:
    """Whether this is the thread on which Ray settles futures, and so runs their callbacks."""
    return _thread.is_rays


def _get(
    original: Callable[..., Any],
    worker: Any,
    object_refs: list[Any],
    timeout: float | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    limit = None if timeout is None or timeout < 0 else timeout
    outer = _thread.get
    _thread.get = Get(limit, options.get("use_object_store", False), time.monotonic())
    try:
        return original(worker, object_refs, timeout, *args, **options)
    finally:
        _thread.get = outer


@dataclass(frozen=True)
class Awaited:
    """Stands for a value that is met on Ray's event thread, which must not wait for a transfer."""

    read: Callable[[], Any]

    def settle(self, set_result: Callable[[Any], None], future: Any) -> None:
        try:
            value = self.read()
        except Exception as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        else:
            set_result(value)


def _set_future(original: Callable[..., None], result: Any, *, py_future: Any) -> None:
    set_result, _thread.is_rays = functools.partial(original, py_future=py_future), True
    if not isinstance(result, Awaited):
        set_result(result)
    elif not py_future.cancelled():
        work = functools.partial(result.settle, set_result, py_future)
        threading.Thread(None, work, "tensorway-await", daemon=True).start()


@functools.cache
def install() -> None:
    hooks.wrap("get", _get)
    hooks.wrap("set future", _set_future)
