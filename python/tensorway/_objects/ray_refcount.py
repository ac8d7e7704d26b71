"""Has Ray count the refs that travel through it.

Such a ref carries a sentinel: an empty Ray object that the value's source owns. Ray counts that as
it counts any `ObjectRef`, and calls the source back when the last has gone. It also leaves an idle
worker running for as long as the worker owns one.

This needs no set-up, and does not import Ray.
"""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, TypeAlias

from tensorway import _native
from tensorway._objects.holds import Hold, pin

Counted: TypeAlias = list[tuple[int | None, object]]
"""For each hold, the index of its value among a ref's tickets, and its sentinel."""

_SERIALIZER = "ray._private.serialization"


def export(
    holds: Sequence[Hold], tickets: list[_native.Ticket], pickler: FrameType | None
) -> Counted | None:
    """What a pickle needs in order to keep the values alive. `pickler` is what calls for it."""
    if not (_SERIALIZER in sys.modules and _is_counted(pickler) and _can_count()):
        pin(holds)
        return None
    index = {ticket: at for at, ticket in enumerate(tickets)}
    return [(hold.ticket and index[hold.ticket], _sentinel(hold)) for hold in holds]


def borrow(counted: Counted, tickets: list[_native.Ticket]) -> tuple[Hold, ...]:
    """The holds of a ref that has been unpickled."""
    holds = tuple(Hold(None if at is None else tickets[at], sentinel) for at, sentinel in counted)
    for hold in holds:
        hold.sentinel = _worker().worker_id, hold.keeps
    return holds


def _worker() -> Any:
    return sys.modules["ray._private.worker"].global_worker


def _can_count() -> bool:
    """Older releases of Ray cannot call back, and so their refs are pinned."""
    return hasattr(_worker().core_worker, "add_object_out_of_scope_callback")


def _sentinel(hold: Hold) -> object:
    worker, keeps = _worker(), [hold.keeps]
    # After `ray.shutdown` and a new `ray.init`, an earlier sentinel means nothing.
    if hold.sentinel is None or hold.sentinel[0] != worker.worker_id:
        sentinel = sys.modules["ray"].put(b"")
        worker.core_worker.add_object_out_of_scope_callback(sentinel, lambda _: keeps.clear())
        hold.sentinel = worker.worker_id, sentinel
    return hold.sentinel[1]


def _is_counted(frame: FrameType | None) -> bool:
    """Whether this pickle is an argument, a result or a `ray.put`.

    Ray counts the `ObjectRef`s of those alone. Its serializer has no flag that tells them from a
    compiled graph's messages, or from a plain pickle that some object makes of its own contents.
    """
    while frame and _module(frame).startswith("ray.cloudpickle"):
        frame = frame.f_back
    if frame is None or _module(frame) != _SERIALIZER:
        return False
    while frame and _module(frame) == _SERIALIZER:
        frame = frame.f_back
    # Arguments and results are serialized by Ray's compiled code, which has no frames.
    called_from_python = frame is not None and "serialize" in frame.f_code.co_names
    return not called_from_python or _module(frame) == "ray._private.worker"


def _module(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""
