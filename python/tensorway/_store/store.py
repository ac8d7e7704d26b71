"""The handle on a store."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, final, overload

from tensorway import _native
from tensorway._errors import ConfigError, Error, MismatchError, printable
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._store import batches, reading, table
from tensorway._store.reading import ColumnInfo, Plan
from tensorway._values.dense import tensor_types

Keys: TypeAlias = str | Iterable[str]
Folder: TypeAlias = str | os.PathLike[str]
Batch: TypeAlias = Literal["dense", "jagged"]

_FIELD = ""
"""The one field that a `Store` gives its keys."""


@dataclass(frozen=True)
class UnitStats:
    """How full one unit of a store is."""

    name: str
    """Its host and process id."""
    used: int
    """The memory of its values and its index."""
    capacity: int
    values: int
    """How many values it has a copy of."""
    spilled: int = 0
    """The bytes of those that are on disk."""
    missing: int = 0
    """How many values it has yet to copy from other units, after a loss."""
    copies: int = 1
    """How many copies the store now makes of each value."""


@final
class Store:
    """Keys to values, in memory. The handle pickles, and works in any process on any host.

        store = tw.Store(capacity="8GiB")
        store.put({"a": a, "b": b})                    # in any process that has the handle
        batch = store.get(["b", "a"], batch="jagged")  # in any other
        store.delete(["a", "b"])

    The values live in the process that made the store, until they are deleted, the store is closed
    or that process exits. For one unit on each node of a Ray cluster, see
    :func:`tensorway.ray.start_store`. Treat a pickled handle like a password.

    Args:
        capacity: The most memory that its values and their index take. It takes memory only as it
            fills. By default, half of the host's or the container's.
        spill: A folder on a local disk, to which the coldest values go when the memory is full.
    """

    __module__ = "tensorway"
    __slots__ = ("__weakref__", "_native")

    def __init__(self, capacity: int | str | None = None, *, spill: Folder | None = None) -> None:
        folder = spill_folder(spill)
        folder = folder and os.path.expanduser(folder)
        self._native = _native.Store.start(process.node(), parse_capacity(capacity), folder)

    def put(
        self,
        values: Any,
        *,
        keys: Iterable[str] | None = None,
        wait: bool = False,
        timeout: Seconds | None = None,
    ) -> None:
        """Copies values into the store, all or none. They replace any that the keys had.

            store.put({"prompt/7": tokens, "config": {"lr": 0.1}})
            store.put(logits, keys=["a", "b", "c"])  # a row for each key

        Args:
            values: A mapping from strings to whatever :func:`put` takes. With ``keys``, a sequence
                of values, or a dense or nested tensor whose rows they are.
            keys: The key of each of ``values``.
            wait: If the store is full, waits for room until the time is up.
            timeout: The seconds that the call may take. By default, the setting of that name.

        Raises:
            CapacityError: There is no room. It has the ``used``, ``wanted`` and ``capacity`` bytes.
        """
        self._put(values, keys, wait)(seconds("timeout", timeout), None)

    async def put_async(
        self,
        values: Any,
        *,
        keys: Iterable[str] | None = None,
        wait: bool = False,
        timeout: Seconds | None = None,
    ) -> None:
        """Like :meth:`put`, without blocking the event loop. Do not change the values meanwhile."""
        await table.in_background(
            self._native, self._put(values, keys, wait), seconds("timeout", timeout), wait
        )

    def _put(self, values: Any, keys: Iterable[str] | None, wait: bool) -> table.Call[int]:
        if isinstance(values, Mapping) == (keys is not None):
            raise TypeError("put takes a mapping from keys to values, or values and keys=")
        if keys is None:
            # Not `values` itself: iterating over a TensorDict gives its rows.
            listed, values = _listed(values.keys()), list(values.values())
        elif isinstance(keys, str | set | frozenset) or not _is_in_order(values):
            raise TypeError("with keys=, put takes a list of keys and a list or tensor of values")
        else:
            listed = _listed(keys)
        return functools.partial(table.put, self._native, listed, {_FIELD: values}, wait)

    def get(
        self,
        keys: Keys,
        *,
        batch: Batch | None = None,
        out: Any = None,
        device: object = None,
        timeout: Seconds | None = None,
    ) -> Any:
        """Gets a key's value, or those of many keys at once.

            a, b = store.get(["a", "b"])
            store.get(["a", "b"], batch="dense")  # one tensor, with a row for each key
            store.get(["a", "b"], out=buffer)     # the same, in memory that the caller has

        Args:
            keys: A key, or a list of them.
            batch: Lands tensors in one ``"dense"`` tensor, or in one ``"jagged"`` nested tensor.
            out: Where to land. For a key, tensors in the structure of its value. For a list, a list
                of those or of ``None``, or one tensor for the batch. All is checked before the
                first write.
            device: Where torch tensors are to land, as for :func:`tensorway.get`.
            timeout: The seconds that the call may take. By default, the setting of that name.

        Returns:
            The value, a list of them, or the batch, which is the caller's own.

        Raises:
            KeyError: The store does not have some of the keys. They are the error's ``keys``.
            PeerLostError: Every copy of them has been lost.
            MismatchError: The values do not make such a batch, or do not fit ``out``.
        """
        return self._get(keys, batch, out, device)(seconds("timeout", timeout), None)

    async def get_async(
        self,
        keys: Keys,
        *,
        batch: Batch | None = None,
        out: Any = None,
        device: object = None,
        timeout: Seconds | None = None,
    ) -> Any:
        """Like :meth:`get`, without blocking the event loop.

        If it is cancelled, nothing writes ``out`` once the ``CancelledError`` has come out of it.
        """
        return await table.in_background(
            self._native, self._get(keys, batch, out, device), seconds("timeout", timeout)
        )

    def _get(self, keys: Keys, batch: Batch | None, out: Any, device: object) -> table.Call[Any]:
        listed, single = _listed(keys), isinstance(keys, str)
        plan = _planner(single, len(listed), batch, out)
        mapping: Any = None if out is not None else "columns" if batch else "values"

        def get(timeout: float | None, cancel: _native.Cancel | None) -> Any:
            attempts = 0

            def counted(info: ColumnInfo) -> Plan:
                nonlocal attempts
                attempts += 1
                return plan(info)

            try:
                (result,) = table.get(
                    self._native,
                    listed,
                    [_FIELD],
                    counted,
                    timeout,
                    cancel,
                    device,
                    mapping=mapping,
                )
            except Error as error:
                raise _about_out(error, out, error.out_touched or attempts > 1) from None
            return result[0] if single and batch is None else result

        return get

    @overload
    def contains(self, keys: str, *, timeout: Seconds | None = None) -> bool: ...  # type: ignore[overload-overlap]
    @overload
    def contains(self, keys: Iterable[str], *, timeout: Seconds | None = None) -> list[bool]: ...
    def contains(self, keys: Keys, *, timeout: Seconds | None = None) -> bool | list[bool]:
        """Whether the store has a key, or each of a list. ``key in store`` asks the same.

        Raises:
            PeerLostError: A key was put, and every copy of it has been lost.
        """
        return self._contains(keys)(seconds("timeout", timeout), None)

    @overload
    async def contains_async(self, keys: str, *, timeout: Seconds | None = None) -> bool: ...  # type: ignore[overload-overlap]
    @overload
    async def contains_async(
        self, keys: Iterable[str], *, timeout: Seconds | None = None
    ) -> list[bool]: ...
    async def contains_async(
        self, keys: Keys, *, timeout: Seconds | None = None
    ) -> bool | list[bool]:
        """Like :meth:`contains`, without blocking the event loop."""
        return await table.in_background(
            self._native, self._contains(keys), seconds("timeout", timeout)
        )

    def _contains(self, keys: Keys) -> table.Call[bool | list[bool]]:
        ask = functools.partial(self._native.contains, process.node(), _listed(keys), _FIELD)
        return (lambda *limits: ask(*limits)[0]) if isinstance(keys, str) else ask

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.contains(key)

    def delete(self, keys: Keys, *, timeout: Seconds | None = None) -> None:
        """Deletes a key or a list of them. One that the store does not have is no error."""
        self._native.delete(process.node(), _listed(keys), seconds("timeout", timeout), None)

    async def delete_async(self, keys: Keys, *, timeout: Seconds | None = None) -> None:
        """Like :meth:`delete`, without blocking the event loop."""
        delete = functools.partial(self._native.delete, process.node(), _listed(keys))
        await table.in_background(self._native, delete, seconds("timeout", timeout))

    def keys(self, *, timeout: Seconds | None = None) -> list[str]:
        """Every key that has been put and not deleted, in order."""
        fields = self._native.listing(process.node(), seconds("timeout", timeout), None)
        return list(fields.get(_FIELD, ()))

    def stats(self, *, timeout: Seconds | None = None) -> list[UnitStats]:
        """How full each unit is. One that has died or does not answer is left out."""
        units = self._native.usage(process.node(), seconds("timeout", timeout))
        return [UnitStats(*unit) for unit, _ in units]

    def close(self, *, timeout: Seconds | None = None) -> None:
        """Drops every value and frees the memory, for all handles. Any process may call it."""
        self._native.close(process.node(), seconds("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return of_units, (units_of(self),)

    def __repr__(self) -> str:
        first, *others = self._native.units
        return f"<tensorway.Store {'of' if others else 'in'} {str(first).rpartition(' from ')[2]}>"


def parse_capacity(capacity: object) -> int | None:
    if capacity is None:
        return None
    if size := _native.parse_size(text := str(capacity)):
        return size
    raise ConfigError(
        f'capacity is "{printable(text)}", but must be a size above zero, such as 8GiB'
    )


def spill_folder(spill: object) -> str | None:
    """Makes a relative path absolute, but leaves a ``~`` for the host that has the unit."""
    if not isinstance(spill, str | os.PathLike | None):
        raise ConfigError(f"spill is {spill!r}, but must be the path of a folder")
    path = os.fsdecode(spill or "").strip()
    return (path if path.startswith("~") else os.path.abspath(path)) if path else None


def units_of(store: Store) -> list[bytes]:
    return [unit.to_bytes() for unit in store._native.units]


def of_units(units: list[bytes]) -> Store:
    return wrap(_native.Store(list(map(_native.Ticket.from_bytes, units))))


def wrap(native: _native.Store) -> Store:
    store = object.__new__(Store)
    store._native = native
    return store


def _is_in_order(values: object) -> bool:
    has_rows = isinstance(values, Sized) and not isinstance(values, set | frozenset)
    return has_rows and not isinstance(values, str | bytes | bytearray)


def _listed(keys: Keys) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    if not isinstance(keys, Iterable) or isinstance(keys, bytes):
        raise TypeError(f"a key must be a string, and this is {keys!r}")
    if isinstance(keys, Sized):
        _native.Store.check_batch(len(keys), 1)
    listed, rest = list[str](), iter(keys)
    while more := list(itertools.islice(rest, 1 << 16)):  # An iterator may never end.
        listed += more
        _native.Store.check_batch(len(listed), 1)
    if not all(issubclass(kind, str) for kind in set(map(type, listed))):
        wrong = next(key for key in listed if not isinstance(key, str))
        raise TypeError(f"a key must be a string, and this is {wrong!r}")
    return listed


def _planner(
    single: bool, count: int, batch: Batch | None, out: Any
) -> Callable[[ColumnInfo], Plan]:
    if batch not in (None, "dense", "jagged"):
        raise ConfigError(f"batch is {batch!r}, but must be 'dense', 'jagged' or None")
    if batch is None and single:
        return lambda info: reading.separately(info, None if out is None else [out], "out")
    if batch is None and isinstance(out, tensor_types()):
        batch = "jagged" if getattr(out, "is_nested", False) else "dense"
    if batch is not None:
        return functools.partial(batches.dense if batch == "dense" else batches.jagged, out=out)
    if out is not None and (not isinstance(out, Sequence) or len(out) != count):
        raise MismatchError(
            f"out must be a tensor, or a list of {count} with an entry for each key"
        )
    return functools.partial(reading.separately, outs=out)


def _about_out(error: Error, out: Any, touched: bool) -> Error:
    """Makes `error` say whether the caller's memory has been written."""
    error.out_touched = touched and out is not None
    if out is not None:
        message = str(error).removesuffix("; the output is untouched")
        state = "was partly written" if touched else "is untouched"
        error.args = (f"{message}; the output {state}",)
    return error
