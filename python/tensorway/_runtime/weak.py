"""A weak dictionary for hot paths."""

import functools
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class WeakValues(Generic[_T]):
    """`WeakValueDictionary` removes entries in Python code, where a Ctrl-C would be swallowed."""

    def __init__(self) -> None:
        self._refs: dict[Hashable, weakref.ref[_T]] = {}

    def add(self, key: Hashable, value: _T) -> _T:
        self._refs[key] = weakref.ref(value, functools.partial(self._refs.pop, key))
        return value

    def get(self, key: Hashable) -> _T | None:
        weak = self._refs.get(key)
        return None if weak is None else weak()

    def values(self) -> list[_T]:
        return [value for weak in list(self._refs.values()) if (value := weak()) is not None]

    def clear(self) -> None:
        self._refs.clear()
