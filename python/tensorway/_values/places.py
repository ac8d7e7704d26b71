"""Where the tensors are within a value."""

import dataclasses
from collections import UserDict
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

from tensorway._values.shards import leaf_types

Place: TypeAlias = tuple[Hashable, ...]
"""The keys, indices and field names that lead to something."""

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def children(value: Any) -> Iterable[tuple[Hashable, Any]]:
    """What a container holds that may be or hold a tensor. Other objects have no children."""
    if isinstance(value, dict | UserDict):
        return value.items()
    if isinstance(value, list | tuple):
        return () if ATOMS.issuperset(map(type, value)) else enumerate(value)
    if (entries := getattr(value, "__dict__", {}).get("_tensordict")) is not None:
        return children(entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return ()


def find_tensors(value: object) -> dict[Place, Any]:
    types = leaf_types()
    if isinstance(value, types):
        return {(): value}
    found: dict[Place, Any] = {}
    _search((), value, types, found, set())
    return found


def _search(
    place: Place,
    container: object,
    types: tuple[type, ...],
    found: dict[Place, Any],
    above: set[int],
) -> None:
    above.add(id(container))
    for key, child in children(container):
        if isinstance(child, types):
            found[(*place, key)] = child
        elif type(child) not in ATOMS and id(child) not in above:
            _search((*place, key), child, types, found, above)
    above.remove(id(container))


def spell(root: str, place: tuple[Any, ...]) -> str:
    return root + "".join([f"[{_spell_key(key)}]" for key in place])


def _spell_key(key: Any) -> str:
    if isinstance(key, slice):
        bounds = (key.start, key.stop) + (key.step,) * (key.step is not None)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if type(key) is tuple and any(isinstance(item, slice) or item is ... for item in key):
        return ", ".join(map(_spell_key, key))
    return "..." if key is ... else repr(key)
