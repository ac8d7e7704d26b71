"""A store as the Rust core has it: each key has a value for any number of fields."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from tensorway import _native
from tensorway._devices import placement
from tensorway._runtime import executor, process
from tensorway._store import writing
from tensorway._store.reading import ColumnInfo, Plan
from tensorway._values.dense import Memory

_T = TypeVar("_T")

Call = Callable[[float | None, _native.Cancel | None], _T]
"""Something that blocks, given its timeout and what may cancel it."""


async def in_background(
    store: _native.Store, call: Call[_T], timeout: float | None, waits_for_room: bool = False
) -> _T:
    limit = process.node().timeout if timeout is None else timeout
    # Puts that wait for room must not hold up the deletes that make it, nor another store's puts.
    units = store.units
    return await executor.run(call, limit, (units[0], waits_for_room), units)


def put(
    store: _native.Store,
    keys: list[str],
    fields: Mapping[str, Any],
    wait_for_room: bool,
    timeout: float | None,
    cancel: _native.Cancel | None,
    is_restored: bool = False,
) -> int:
    """Each of `fields` is what `writing.column` takes. Gives the time on the store's clock."""
    store.check_batch(len(keys), len(fields))
    node, columns = process.node(), [writing.column(keys, values) for values in fields.values()]
    described = [(name, *column[:2]) for name, column in zip(fields, columns, strict=True)]
    time = store.put(node, keys, described, columns, (wait_for_room, is_restored), timeout, cancel)
    process.collect_mail(node)
    return time


def get(
    store: _native.Store | _native.Snapshot,
    keys: list[str],
    fields: Sequence[str],
    plan: Callable[[ColumnInfo], Plan],
    timeout: float | None,
    cancel: _native.Cancel | None,
    device: object = "cpu",
    created_by: Sequence[int] = (),
    mapping: Literal["columns", "values"] | None = None,
) -> list[Any]:
    """The result of `plan` for each field.

    A key counts as missing if it has been deleted and put anew since its time in `created_by`.
    `mapping` says what `plan` would take as mappings of a unit's memory.
    """
    _native.Store.check_batch(len(keys), len(fields))
    node = process.node()
    plans: list[Plan] = []

    def land(
        columns: list[tuple[list[bytes], bytes, bytes]], mapped: list[list[_native.Block | None]]
    ) -> tuple[list[list[Memory]], list[Memory], list[str], object]:
        plans.clear()  # A retry calls this again.
        plans.extend(
            plan(ColumnInfo(keys, *column, mapping)) for column in zip(columns, mapped, strict=True)
        )
        own = [target for each in plans for target in each.own]
        names = [name for _, name in own]
        return [each.memory for each in plans], [part for part, _ in own], names, plans.copy()

    try:
        with placement.use_device(device):
            if isinstance(store, _native.Store):
                store.get(node, keys, list(fields), land, timeout, cancel, created_by, mapping)
            else:
                store.get(node, keys, list(fields), land, timeout, cancel)
            return [each.finish() for each in plans]
    finally:
        plans.clear()  # Otherwise an error's traceback would keep the buffers alive.
        process.collect_mail(node)


class _Described(Exception):
    """Ends a get before it reads any bytes."""


def describe(
    store: _native.Snapshot,
    keys: list[str],
    field: str,
    timeout: float | None,
    cancel: _native.Cancel | None,
) -> ColumnInfo:
    """What the values are, without their bytes."""
    found: list[ColumnInfo] = []

    def stop(info: ColumnInfo) -> Plan:
        found.append(info)
        raise _Described

    with contextlib.suppress(_Described):
        get(store, keys, [field], stop, timeout, cancel)
    return found[0]
