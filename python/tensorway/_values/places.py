"""Where the tensors are within a value."""

import argparse
import dataclasses
import functools
import gc
import sys
import types
from collections import OrderedDict, UserDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorway._compat import tensordict
from tensorway._compat.torch import module_tables
from tensorway._errors import CapacityError
from tensorway._values import collector
from tensorway._values.shards import Shard, leaf_types
from tensorway._values.steps import Call

Place: TypeAlias = tuple[Hashable, ...]
"""The keys, indices and field names that lead to something."""

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})

MAX_TENSORS = 1 << 24
"""As in the wire format. Here a tensor counts once for each place that it has."""
MAX_DEPTH = 200
"""Within Python's usual recursion limit, pickle manages little more."""
_FEW = 8
"""Up to this many entries, a loop in Python is as fast as setting up loops in C."""


def children(value: Any) -> Iterable[tuple[Hashable, Any]]:
    """What a container holds that may be or hold a tensor. Other objects have no children."""
    if isinstance(value, dict | UserDict):
        return value.items()
    if isinstance(value, list | tuple):
        return () if ATOMS.issuperset(map(type, value)) else enumerate(value)
    if (entries := getattr(value, "__dict__", {}).get(tensordict.ENTRIES)) is not None:
        return children(entries)
    if is_module(value):
        own = _attributes_of_every_module()
        return [
            item for held in module_tables(value) for item in held.items() if item[0] not in own
        ]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return vars(value).items()
    return ()


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


@functools.cache
def _attributes_of_every_module() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch.nn"].Module()))


def find_tensors(value: object, opaque: list[tuple[Place, Any]] | None = None) -> dict[Place, Any]:
    """Adds to `opaque` the objects that it cannot look into."""
    return dict(zip(*list_tensors(value, opaque), strict=True))


def list_tensors(
    value: object, opaque: list[tuple[Place, Any]] | None = None
) -> tuple[list[Place], list[Any]]:
    """The keys and the values of `find_tensors`."""
    leaves = leaf_types()
    if isinstance(value, leaves):
        return [()], [value]
    search = _Search(leaves, opaque)
    search.enter((), value)
    return search.results()


_CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.FrameType,
    types.GeneratorType,
)
"""What refers to much of the program, and holds no data of its own."""


def reachable_tensors(value: object) -> Iterator[Any]:
    """Every tensor that `value` holds, in any attribute, slot or collection."""
    leaves, seen, waiting = leaf_types(), set[int](), [value]
    while waiting:
        if type(each := waiting.pop()) in ATOMS or id(each) in seen or isinstance(each, _CODE):
            continue
        seen.add(id(each))
        if not isinstance(each, leaves):
            waiting += gc.get_referents(each)
            continue
        yield each
        if not isinstance(each, Shard):
            waiting += getattr(each, "__dict__", {}).values()


def replace(value: Any, place: Place, new: object) -> Any:
    """`value` with `new` at `place`. Only a tuple on the way is made anew."""
    if not place:
        return new
    key: Any = place[0]
    holder = getattr(value, "__dict__", {}).get(tensordict.ENTRIES, value)
    if isinstance(holder, tuple):
        items = list(holder)
        items[key] = replace(holder[key], place[1:], new)
        return getattr(type(holder), "_make", type(holder))(items)
    if isinstance(holder, dict | UserDict | list):
        holder[key] = replace(holder[key], place[1:], new)
    elif holder is not value:
        replace(holder, place, new)
    elif is_module(holder):
        table = next(table for table in module_tables(holder) if key in table)
        table[key] = replace(table[key], place[1:], new)
    else:
        object.__setattr__(holder, key, replace(getattr(holder, key), place[1:], new))
    return value


def _held(container: Any) -> Iterable[Any]:
    held: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return held


class _SharedContainer(NamedTuple):
    """A container that was first met at this depth, where it had these of the value's tensors."""

    depth: int
    tensors: range
    container: object


class _Search:
    """Looks into each container once, since a few shared ones can make countless places."""

    def __init__(self, leaves: tuple[type, ...], opaque: list[tuple[Place, Any]] | None) -> None:
        self._types, self._opaque, self._count = leaves, opaque, 0
        # Pairs would survive until the collector's oldest generation, and set off full passes.
        self._places: list[Place] = []
        self._found: list[Any] = []
        self._met: dict[int, _SharedContainer | None] = {}
        """``None`` while the search is inside."""

    def enter(self, place: Place, container: object) -> None:
        first, leaves, met = self._count, self._types, self._met
        met[id(container)] = None
        entries = children(container)
        if self._opaque is not None and entries == () and not isinstance(container, list | tuple):
            self._opaque.append((place, container))
        if (keys := self._keys_if_flat(place, container)) is not None:
            with collector.paused_for(len(keys)):
                self._places += map(place.__add__, zip(keys))
            self._found += _held(container)
            self._count += len(keys)
            entries = ()
        for key, child in entries:
            if len(place) >= MAX_DEPTH:
                where = format_path("value", place[:3])
                raise limit_error(f"{MAX_DEPTH} levels of nesting, and this has more, in {where}")
            if isinstance(child, leaves):
                self._places.append((*place, key))
                self._found.append(child)
                self._count += 1
            elif type(child) in ATOMS:
                continue
            elif id(child) not in met:
                self.enter((*place, key), child)
            elif (again := met[id(child)]) and again.tensors:
                self._places.append((*place, key))
                self._found.append(again)
                self._count += len(again.tensors)
            if self._count > MAX_TENSORS:
                raise limit_error(f"{MAX_TENSORS} tensors, and this has more")
        met[id(container)] = _SharedContainer(len(place), range(first, self._count), container)

    def _keys_if_flat(self, place: Place, container: Any) -> Collection[Hashable] | None:
        """The keys of a container of nothing but tensors, as a state dict is, within the limits."""
        if (
            type(container) in (dict, OrderedDict, list, tuple)
            and len(place) < MAX_DEPTH
            and _FEW < len(container) <= MAX_TENSORS - self._count
            and set(self._types).issuperset(map(type, _held(container)))
        ):
            return container if isinstance(container, dict) else range(len(container))
        return None

    def results(self) -> tuple[list[Place], list[Any]]:
        if _SharedContainer not in map(type, self._found):
            return self._places, self._found
        places: list[Place] = []
        tensors: list[Any] = []
        for place, found in zip(self._places, self._found, strict=True):
            if type(found) is _SharedContainer:
                before = slice(found.tensors.start, found.tensors.stop)
                places += [place + at[found.depth :] for at in places[before]]
                tensors += tensors[before]
            else:
                places.append(place)
                tensors.append(found)
        return places, tensors


def limit_error(limit: str) -> CapacityError:
    return CapacityError(f"a value may have at most {limit}")


def format_path(root: str, place: tuple[Any, ...]) -> str:
    if len(place) == 1 and type(place[0]) in ATOMS:  # A get into `out` names every tensor.
        return f"{root}[{place[0]!r}]"
    steps = (str(key) if isinstance(key, Call) else f"[{_format_key(key)}]" for key in place)
    return root + "".join(steps)


def _format_key(key: Any) -> str:
    if isinstance(key, slice):
        bounds = (key.start, key.stop) + (key.step,) * (key.step is not None)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if type(key) is tuple and any(isinstance(item, slice) or item is ... for item in key):
        return ", ".join(map(_format_key, key))
    return "..." if key is ... else repr(key)
