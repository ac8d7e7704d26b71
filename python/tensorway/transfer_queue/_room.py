"""Works out whether a checkpoint fits in a store, before the store is emptied for it."""

from collections.abc import Sequence
from typing import Any

from tensorway import _native
from tensorway._errors import CapacityError
from tensorway._store import writing
from tensorway._store.store import UnitStats

# Splitting batches adds to the index, and keys hash to their homes a little unevenly.
_INDEX_MARGIN = 1.25
# The checksums of a spilled value take this fraction of its size.
_CHECKSUMS = 1 / 4096


class Room:
    """Follows a load, which gives each batch to the emptiest units, or else halves it."""

    def __init__(self, usages: Sequence[tuple[tuple[Any, ...], int]]) -> None:
        self._units = [(UnitStats(*stats), disk_free) for stats, disk_free in usages]
        self._copies = self._units[0][0].copies
        self._batches: list[list[int]] = []
        """The size of each value of each."""
        self._holder_index = self._home_index = 0

    def add(self, field: str, keys: list[str], values: writing.Rows) -> None:
        description = writing.column(keys, values).description
        holder, home = _native.Store.index_bytes(keys, field, description)
        self._holder_index, self._home_index = self._holder_index + holder, self._home_index + home
        self._batches.append(memoryview(description[2]).cast("q").tolist())

    def check(self, what: str) -> None:
        count, nbytes = len(self._units), sum(map(sum, self._batches))
        homes = min(max(self._copies, 2), count)
        index = (self._copies * self._holder_index + homes * self._home_index) / count
        index = max(index * (_INDEX_MARGIN if count > 1 else 1) - _native.Store.FREE_INDEX, 0)
        # For each unit, the most that one value may take, and what all together may.
        units = []
        for unit, disk_free in self._units:
            disk = unit.spilled + disk_free
            memory = unit.capacity - index - min(disk, nbytes) * _CHECKSUMS
            units.append([memory, memory + disk])
        if not all(self._place(lens, units) for lens in self._batches):
            wanted, capacity = (
                self._copies * nbytes + int(count * index),
                sum(u.capacity for u, _ in self._units),
            )
            error = CapacityError(
                f"{what} needs {wanted} bytes with its copies and index, each value whole in one "
                f"unit, and the store holds {capacity} in {count} units"
            )
            error.used, error.wanted, error.capacity = (
                sum(u.used for u, _ in self._units),
                wanted,
                capacity,
            )
            raise error

    def _place(self, lens: list[int], units: list[list[float]]) -> bool:
        nbytes = sum(lens)
        fitting = [unit for unit in units if nbytes <= min(unit)]
        if len(fitting) < self._copies:
            half = len(lens) // 2
            return not lens or (
                half > 0 and self._place(lens[:half], units) and self._place(lens[half:], units)
            )
        for unit in sorted(fitting, key=lambda unit: -unit[1])[: self._copies]:
            unit[1] -= nbytes
        return True
