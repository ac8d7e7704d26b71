"""How Ray counts the refs within a pickle. This module does not import Ray.

Refs travel through any release of Ray with no set-up, so nothing here raises for a missing name.
`is_counted` is then false, and the value is pinned.
"""

import contextlib
import functools
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, Literal, TypeAlias

from tensorway._compat import require_version
from tensorway._errors import ConfigError

_SERIALIZER = "ray._private.serialization"
_WORKER = "ray._private.worker"
_SERIALIZING = (
    _SERIALIZER,
    "tensorway._compat.ray.hooks",
    "tensorway._compat.ray.objects",
    "tensorway.ray._objects",
)
"""The modules that are on the stack between Ray's pickler and whoever wants a value serialized."""

Use: TypeAlias = Literal["put", "argument", "result"]

# The seconds between two looks at Ray's counts double from the first to the second while no
# sentinel comes or goes. A look lists all of the process's refs, so it is never more than this
# share of the time.
_POLL_DELAYS, _POLL_SHARE = (0.01, 1.0), 0.05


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
    if add_callback := getattr(worker.core_worker, "add_object_out_of_scope_callback", None):
        add_callback(sentinel, functools.partial(_call_once, callbacks))
    else:
        _poller(worker.worker_id).put(None)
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


@functools.cache
def _poller(worker_id: bytes) -> queue.SimpleQueue[None]:
    """Before 2.57 Ray cannot call back, so a thread looks for the sentinels that it has stopped
    counting. The queue tells that thread of a new one."""
    news = queue.SimpleQueue[None]()
    threading.Thread(None, _poll, "tensorway-refs", [worker_id, news], daemon=True).start()
    return news


def _poll(worker_id: bytes, news: queue.SimpleQueue[None]) -> None:
    module, callbacks = sys.modules[_WORKER], _callbacks(worker_id)
    shortest, longest = _POLL_DELAYS
    delay = shortest
    while True:
        # Ray counts each of these already, so one that is missing from a later list has gone.
        sentinels, started = list(callbacks), time.thread_time()
        with module._connect_or_shutdown_lock:
            worker = module.global_worker
            if not worker.connected or worker.worker_id != worker_id:
                return
            counted = set(map(os.fsdecode, worker.core_worker.get_all_reference_counts()))
        gone = [sentinel for sentinel in sentinels if sentinel.hex() not in counted]
        pause = max(shortest, (time.thread_time() - started) / _POLL_SHARE)
        for sentinel in gone:
            _call_once(callbacks, sentinel)
        time.sleep(pause)
        delay = shortest if gone else min(2 * delay, longest)
        with contextlib.suppress(queue.Empty):
            news.get(timeout=delay if callbacks else None)
            delay = shortest
            while True:
                news.get_nowait()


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
    if frame is None or not _module(frame).startswith(_SERIALIZING):
        return False
    if _use(frame := _serializers_caller(frame)) is None:
        return False
    # Ray lets go of a constructor's arguments, although a restart needs them again.
    if frame and _module(frame) == "ray.actor" and frame.f_locals.get("max_restarts"):
        return False
    return _can_count()


@functools.cache
def _can_count() -> bool:
    """Releases that are older than `tensorway.ray` needs have not been tried."""
    try:
        require_version("ray", sys.modules["ray"].__version__)
    except ConfigError:
        return False
    core = sys.modules[_WORKER].global_worker.core_worker
    ways = "add_object_out_of_scope_callback", "get_all_reference_counts"
    return any(hasattr(core, name) for name in ways)


def use() -> Use | None:
    """What Ray is serializing, when asked from within. ``None`` unless it makes an object of it."""
    return _use(_serializers_caller(sys._getframe(1)))


def _serializers_caller(frame: FrameType | None) -> FrameType | None:
    while frame and _module(frame).startswith(_SERIALIZING):
        frame = frame.f_back
    return frame


def _use(caller: FrameType | None) -> Use | None:
    """Arguments and results are serialized by Ray's compiled code, which has no frames."""
    names = caller.f_code.co_names if caller else ()
    if caller and "serialize" in names:
        return "put" if _module(caller) == _WORKER else None
    submits = {"submit_task", "submit_actor_task", "create_actor"}
    return "result" if submits.isdisjoint(names) else "argument"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
