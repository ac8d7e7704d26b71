"""How Ray counts the refs within a pickle. This module does not import Ray.

Refs travel through any release of Ray with no set-up, so nothing here raises for a missing name.
`is_counted` is then false, and the value is pinned.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

_SERIALIZER = "ray._private.serialization"
_WORKER = "ray._private.worker"


def worker_id() -> bytes:
    found: bytes = sys.modules[_WORKER].global_worker.worker_id
    return found


def make_sentinel(when_dropped: Callable[[], None]) -> Any:
    """An empty object. Ray calls back once no live process or object has a ref to it."""
    put, core = sys.modules["ray"].put, sys.modules[_WORKER].global_worker.core_worker
    if core.current_actor_is_asyncio():
        # Ray derives an object's id from its thread's task id. The thread that serializes an async
        # actor's results may have none, and equal ids abort a worker. A new thread's is random.
        with ThreadPoolExecutor(1) as thread:
            sentinel = thread.submit(put, b"").result()
    else:
        sentinel = put(b"")
    core.add_object_out_of_scope_callback(sentinel, lambda _: when_dropped())
    return sentinel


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
    while frame and _module(frame).startswith("ray.cloudpickle"):
        frame = frame.f_back
    if frame is None or _module(frame) != _SERIALIZER:
        return False
    while frame and _module(frame) == _SERIALIZER:
        frame = frame.f_back
    # Arguments and results are serialized by Ray's compiled code, which has no frames.
    if frame and "serialize" in frame.f_code.co_names and _module(frame) != _WORKER:
        return False
    # Older releases of Ray cannot call back.
    core = sys.modules[_WORKER].global_worker.core_worker
    return hasattr(core, "add_object_out_of_scope_callback")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
