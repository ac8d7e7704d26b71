"""A store as the Rust core has it: each key has a value for any number of fields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensorway import _native, _process, _threads
from tensorway._devices import placement
from tensorway._store import writing
from tensorway._store.reading import Found, Plan
from tensorway._values.dense import Memory

_T = TypeVar("_T")

Call = Callable[[float | None, _native.Cancel | None], _T]
"""Something that blocks, given its timeout and what may cancel it."""


async def in_background(
    store: _native.Store, call: Call[_T], timeout: float | None, waits_for_room: bool = False
) -> _T:
    limit = _process.node().timeout if timeout is None else timeout
    # Puts that wait for room must not hold up the deletes that make it, nor another store's puts.
    units = store.units
    return await _threads.run(call, limit, (units[0], waits_for_room), units)


def put(
    store: _native.Store,
    keys: list[str],
    fields: Mapping[str, Any],
    wait_for_room: bool,
    timeout: float | None,
    cancel: _native.Cancel | None,
) -> None:
    """Each of `fields` is a sequence of values, or a tensor whose rows they are."""
    store.check_batch(len(keys), len(fields))
    node, columns = _process.node(), [writing.column(keys, values) for values in fields.values()]
    described = [(name, *column[:2]) for name, column in zip(fields, columns, strict=True)]
    store.put(node, keys, described, columns, wait_for_room, timeout, cancel)
    _process.collect_mail(node)


def get(
    store: _native.Store,
    keys: list[str],
    fields: Sequence[str],
    plan: Callable[[Found], Plan],
    timeout: float | None,
    cancel: _native.Cancel | None,
    device: object = "cpu",
) -> list[Any]:
    """The result of `plan` for each field."""
    store.check_batch(len(keys), len(fields))
    node = _process.node()
    plans: list[Plan] = []

    def land(
        columns: list[tuple[list[bytes], bytes, bytes]],
    ) -> tuple[list[list[Memory]], list[Memory], list[str], object]:
        plans.clear()  # Those of an earlier attempt.
        plans.extend(plan(Found(keys, column)) for column in columns)
        own = [target for each in plans for target in each.own]
        names = [name for _, name in own]
        return [each.memory for each in plans], [part for part, _ in own], names, plans.copy()

    try:
        with placement.placing(device):
            store.get(node, keys, list(fields), land, timeout, cancel)
            return [each.finish() for each in plans]
    finally:
        plans.clear()  # Or an error's traceback would hold the memory.
        _process.collect_mail(node)
