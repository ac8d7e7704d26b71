"""What lets the core refuse or notice a write to a lent value."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tensorway import _native
from tensorway._runtime.weak import WeakValues


class Lent(NamedTuple):
    """Keeps one lent buffer in place."""

    holder: object
    counter: tuple[int, int] | None = None
    """The address and size of a counter of writes to it, which `holder` keeps alive too."""
    array: np.ndarray[Any, Any] | None = None


_read_only = WeakValues[_native.ReadOnly]()


def of(keep: Iterable[object]) -> tuple[list[tuple[int, int]], list[_native.ReadOnly]]:
    """The counters to watch, and the arrays to make read-only."""
    lent = [each for each in keep if isinstance(each, Lent)]
    arrays = [each.array for each in lent if each.array is not None]
    counters = [each.counter for each in lent if each.counter is not None]
    return counters, [protection for array in arrays for protection in _protections(array)]


def _protections(array: np.ndarray[Any, Any]) -> Iterable[_native.ReadOnly]:
    """For the array, and for its base unless that has other elements too."""
    base = array.base
    for each in (array, base) if getattr(base, "nbytes", None) == array.nbytes else (array,):
        if isinstance(each, np.ndarray):
            known = _read_only.get(id(each))
            if known is not None and known.is_lent:
                yield known
            elif each.flags.writeable:
                yield known or _read_only.add(id(each), _native.ReadOnly(each))


def _lift_all() -> None:
    """A forked child has lent nothing."""
    for protection in _read_only.values():
        if protection.is_lent:
            protection.lift()
    _read_only.clear()


os.register_at_fork(after_in_child=_lift_all)
