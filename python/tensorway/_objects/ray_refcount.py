"""Has Ray count the refs that travel through it.

Such a ref carries a sentinel: an empty Ray object that the value's source owns. Ray counts that as
it counts any `ObjectRef`, and calls the source back when the last has gone. It also leaves an idle
worker running for as long as the worker owns one.

This needs no set-up, and does not import Ray.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tensorway import _native
from tensorway._compat.ray import pickling
from tensorway._objects.holds import Hold, pin, pin_while_held

Counted: TypeAlias = list[tuple[int | None, object]]
"""For each hold, the index of its value among a ref's tickets, and its sentinel."""


def export(holds: Sequence[Hold], tickets: list[_native.Ticket]) -> Counted | None:
    """What a pickle needs in order to keep the values alive. Only a `__reduce__` may call this."""
    if not pickling.is_counted():
        pin(holds)
        return None
    if not pickling.is_driver():
        # Ray tells a source of those whom a borrower has given a ref only when that borrower drops
        # its own. If the borrower dies first, Ray takes the value for unused.
        pin_while_held([hold for hold in holds if hold.sentinel and hold.sentinel[1] is hold.keeps])
    index = {ticket: at for at, ticket in enumerate(tickets)}
    return [(hold.ticket and index[hold.ticket], _sentinel(hold)) for hold in holds]


def borrow(counted: Counted, tickets: list[_native.Ticket]) -> tuple[Hold, ...]:
    """The holds of a ref that has been unpickled."""
    holds = tuple(Hold(None if at is None else tickets[at], sentinel) for at, sentinel in counted)
    for hold in holds:
        hold.sentinel = pickling.worker_id(), hold.keeps
    return holds


def _sentinel(hold: Hold) -> object:
    worker_id, keeps = pickling.worker_id(), [hold.keeps]
    # After `ray.shutdown` and a new `ray.init`, an earlier sentinel means nothing.
    if hold.sentinel is None or hold.sentinel[0] != worker_id:
        hold.sentinel = worker_id, pickling.make_sentinel(keeps.clear)
    return hold.sentinel[1]
