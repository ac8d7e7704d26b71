"""How Ray counts the refs within a pickle. This module does not import Ray.

Refs travel through any release of Ray with no set-up, so nothing here raises for a missing name.
`is_counted` is then false, and the value is pinned.
"""

import functools
import pickle
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

_SERIALIZER = "ray._private.serialization"
_WORKER = "ray._private.worker"


def worker_id() -> bytes:
    found: bytes = sys.modules[_WORKER].global_worker.worker_id
    return found


def is_driver() -> bool:
    return bool(sys.modules[_WORKER].global_worker.mode == sys.modules["ray"].SCRIPT_MODE)


def make_sentinel(when_dropped: Callable[[], None]) -> Any:
    """An empty object. Ray calls back once no live process or object has a ref to it."""
    worker, put = sys.modules[_WORKER].global_worker, sys.modules["ray"].put
    if worker.core_worker.current_actor_is_asyncio():
        # Ray derives an id from its thread's task id. The thread that serializes an async actor's
        # results may have none, and equal ids abort a worker. A new thread's is random.
        with ThreadPoolExecutor(1) as thread:
            sentinel = thread.submit(put, b"").result()
    else:
        sentinel = put(b"")
    callbacks = _callbacks(worker.worker_id)
    callbacks[sentinel.binary()] = when_dropped
    call = functools.partial(_call_once, callbacks)
    worker.core_worker.add_object_out_of_scope_callback(sentinel, call)
    return sentinel


@functools.cache
def _callbacks(worker_id: bytes) -> dict[bytes, Callable[[], None]]:
    """By the id of their sentinel. Ray calls none after its shutdown, so this calls the rest."""
    callbacks: dict[bytes, Callable[[], None]] = {}

    def call_at_shutdown(stopped: threading.Event) -> None:
        stopped.wait()
        for sentinel in list(callbacks):
            _call_once(callbacks, sentinel)

    if is_driver():
        stopped = sys.modules[_WORKER].global_worker.threads_stopped
        threading.Thread(None, call_at_shutdown, "tensorway-ray", [stopped], daemon=True).start()
    return callbacks


def _call_once(callbacks: dict[bytes, Callable[[], None]], sentinel: bytes) -> None:
    if callback := callbacks.pop(sentinel, None):
        callback()


class CopiedBuffers:
    """Pickles as `value` does, with copies of the arrays that Ray would read only later."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        dumps = sys.modules["ray.cloudpickle"].dumps
        data = dumps(self._value, protocol=5, buffer_callback=buffers.append)
        return _loads, (data, [pickle.PickleBuffer(bytes(each.raw())) for each in buffers])


def _loads(data: bytes, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers)


def is_counted() -> bool:
    """Whether the innermost `__reduce__` is pickling an argument, a result or a `ray.put`.

    Ray counts the `ObjectRef`s of those alone. Its serializer has no flag that tells them from a
    compiled graph's messages, or from a plain pickle that some object makes of its own contents.
    So this looks at who has called the pickler.
    """
    if _SERIALIZER not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "__reduce__":
        frame = frame.f_back
    frame = frame and frame.f_back
    while frame and _module(frame).startswith(("ray.cloudpickle", __name__)):
        frame = frame.f_back
    if frame is None or _module(frame) != _SERIALIZER:
        return False
    while frame and _module(frame) == _SERIALIZER:
        frame = frame.f_back
    # Arguments and results are serialized by Ray's compiled code, which has no frames.
    if frame and "serialize" in frame.f_code.co_names and _module(frame) != _WORKER:
        return False
    # Ray lets go of a constructor's arguments, although a restart needs them again.
    if frame and _module(frame) == "ray.actor" and frame.f_locals.get("max_restarts"):
        return False
    # Older releases of Ray cannot call back.
    core = sys.modules[_WORKER].global_worker.core_worker
    return hasattr(core, "add_object_out_of_scope_callback")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
