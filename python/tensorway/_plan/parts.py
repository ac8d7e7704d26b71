"""What the keys and slices after a ref lead to."""

import functools
import math
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any, TypeAlias

from tensorway._errors import MismatchError
from tensorway._plan.structure import Structure
from tensorway._plan.tracing import PLAIN
from tensorway._values import rows, shards
from tensorway._values.crop import Crop
from tensorway._values.dense import framework
from tensorway._values.expansion import Expansion
from tensorway._values.places import ATOMS, Place, children, format_path
from tensorway._values.steps import Call, frozen
from tensorway._values.view import Selection, View, select

Path: TypeAlias = tuple[Any, ...]
"""What stood between each pair of brackets, and the calls of methods."""

_MAX_LISTED = 8


class NoPartError(MismatchError, KeyError, IndexError):
    """Users know it as any of its bases."""

    __str__ = Exception.__str__


class NoTensorError(MismatchError, AttributeError):
    """So that ``hasattr(ref, "shape")`` says whether a ref names a tensor."""


def _entries(value: Any) -> dict[Any, Any]:
    return dict(enumerate(value) if isinstance(value, list | tuple) else children(value))


def _child(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, dict | list | tuple) else _entries(value)[key]


class Part:
    """One dense tensor or a crop of it, or else whatever lies at a place."""

    def __init__(self, structure: Structure, path: Path, root: str) -> None:
        self.structure, self._root, self._path = structure, root, path
        self.place: Place = ()
        self.rows: list[Any] = []
        """The indices that have been applied to a TensorDict on the way to the place."""
        self._rows_by_shape: dict[tuple[int, ...], Selection] = {}
        self.crop: Selection | None = None
        """It counts the elements of the whole tensor, even if the value has only a shard."""
        self.tensor = structure.places.get(())
        for depth, key in enumerate(path):
            try:
                self._follow(key)
            except NoPartError:
                raise
            except LookupError as error:
                raise NoPartError(f"{format_path(root, path[: depth + 1])} {error}") from None

    def _follow(self, key: Any) -> None:
        structure = self.structure
        if self.tensor is not None:
            before = self.crop or Crop.whole(structure.shape(self.tensor))
            is_numpy = structure.specs[self.tensor][0] == "numpy"
            self.crop = select(before, frozen(key, ranges=True), is_numpy)
        elif isinstance(key, Call):
            raise LookupError(f"needs a dense tensor, not a {type(self._holder).__name__}")
        elif self._leads_to_tensor(key):
            self._enter(key)
        elif rows.is_index(key) and (size := rows.batch_size(self._holder)) is not None:
            self.rows.append(frozen(key, ranges=True))
            self._rows_by_shape.clear()
            self._rows_of(size)
        else:
            self._enter(self._step(key))

    def _enter(self, key: Any) -> None:
        self.place = (*self.place, key)
        self.tensor = self.structure.places.get(self.place)
        if self.tensor is not None and self.rows:
            self.crop = self._rows_of(self.structure.shape(self.tensor))

    def _rows_of(self, shape: tuple[int, ...]) -> Selection:
        if shape not in self._rows_by_shape:
            whole: Selection = Crop.whole(shape)
            self._rows_by_shape[shape] = functools.reduce(select, self.rows, whole)
        return self._rows_by_shape[shape]

    @property
    def _holder(self) -> Any:
        """What lies at the place, with placeholders for its tensors."""
        return self.within(self.structure.template)

    def _leads_to_tensor(self, key: Any) -> bool:
        hashable = isinstance(key, Hashable) and not isinstance(key, slice | tuple)
        place = (*self.place, key)
        return hashable and (place in self.structure.places or place in self.structure.holders)

    def _step(self, key: Any) -> Any:
        holder = self._holder
        entries = _entries(holder)
        if isinstance(holder, list | tuple) and isinstance(key, Integral):
            key = int(key)
            if -len(holder) <= key < 0:
                return key + len(holder)
        if any(type(known) is type(key) and known == key for known in entries):
            return key
        name, listed = format_path(self._root, self.place), list(map(repr, entries))
        if len(listed) > _MAX_LISTED:
            listed[_MAX_LISTED:] = [f"and {len(listed) - _MAX_LISTED} more"]
        has = f"has the keys {', '.join(listed)}" if listed else f"is a {type(holder).__name__}"
        raise NoPartError(f"{format_path(name, (key,))} does not exist: {name} {has}")

    def name(self, tensor: int) -> str:
        """What errors call one of its tensors."""
        return format_path("value", (*self._path, *self._first_places.get(tensor, ())))

    @functools.cached_property
    def _first_places(self) -> dict[int, Place]:
        return {tensor: place for place, tensor in reversed(self.places.items())}

    def within(self, value: Any) -> Any:
        """This part of the whole value, before any crop."""
        return functools.reduce(_child, self.place, value)

    @functools.cached_property
    def places(self) -> dict[Place, int]:
        """The dense tensors of this part, by their places within it."""
        if self.tensor is not None:
            return {(): self.tensor}
        if not self.place:
            return self.structure.places
        depth, places = len(self.place), self.structure.places.items()
        return {place[depth:]: tensor for place, tensor in places if place[:depth] == self.place}

    @functools.cached_property
    def needed(self) -> Iterable[int]:
        """The tensors that it takes to make this part."""
        if self.tensor is None and not self.place:
            return range(len(self.structure.specs))
        needed = dict.fromkeys(self.places.values())
        if self.tensor is None and not self._is_plain() and (trace := self.structure.trace()):
            needed |= dict.fromkeys(trace.buffers(self.place, _child))
        return needed

    def crop_of(self, tensor: int) -> Selection | None:
        """What this part has of one of the tensors that it needs, unless that is all of it."""
        if self.tensor is None and self.rows and tensor in self._row_tensors:
            return self._rows_of(self.structure.shape(tensor))
        return self.crop

    @functools.cached_property
    def _row_tensors(self) -> set[int]:
        """The dense entries of a batch. Its other entries arrive whole, and are indexed here."""
        dense = set(self.places.values())
        for place, _ in rows.other_entries(self._holder, self.places):
            trace = self.structure.trace()
            if trace and not dense.isdisjoint(trace.buffers((*self.place, *place), _child)):
                name = format_path(self._root, (*self._path, *place))
                raise MismatchError(f"{name} holds a tensor that is also an entry of its batch")
        return dense

    def _is_plain(self) -> bool:
        """Whether it is only atoms and tensors without attributes, in plain dicts and lists."""
        value = self.structure.template
        for key in self.place:
            if type(value) not in PLAIN:
                return False
            value = value[key]
        waiting, seen = [(self.place, value)], set[int]()
        while waiting:
            place, value = waiting.pop()
            if type(value) in ATOMS:
                continue
            if place in self.structure.places and not getattr(value, "__dict__", None):
                continue
            if type(value) not in (dict, list, tuple) or id(value) in seen:
                return False
            if type(value) is dict and not ATOMS.issuperset(map(type, value)):
                return False
            seen.add(id(value))
            waiting += [((*place, key), child) for key, child in children(value)]
        return True

    def source(
        self, tensor: int, crop: Selection | None
    ) -> tuple[Selection | None, Expansion | None]:
        """What a crop of a tensor needs of its buffer, and how it is then to be expanded.

        A `View` of an expanded tensor needs the whole base, and is applied after the expansion.

        Raises:
            ValueError: The buffer is a shard that does not have all those elements.
        """
        structure, has = self.structure, self.structure.specs[tensor][2]
        if (how := structure.expansions.get(tensor)) is not None:
            return (None, how) if crop is None or isinstance(crop, View) else how.crop(crop, has)
        if (position := structure.shards.get(tensor)) is None or position[1] == has:
            return crop, None
        return shards.within(crop, position, has), None

    def keys(self) -> list[Hashable]:
        value = None if self.tensor is not None else self._holder
        if not (keys := list(_entries(value))) and not isinstance(value, dict | list | tuple):
            raise MismatchError(
                f"{format_path(self._root, self._path)} is not a container, and has no keys"
            )
        return keys

    def _as_tensor(self, attribute: str) -> Any:
        value = self._holder if self.tensor is None else self.structure.placeholder(self.tensor)
        if not hasattr(value, attribute):
            name, kind = format_path(self._root, self._path), type(value).__name__
            raise NoTensorError(f"{name} is a {kind}, which has no {attribute}")
        return getattr(value, attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.tensor is None:
            shape = tuple(self._as_tensor("shape"))
            if not self.rows:
                return shape
            dropped = sum(isinstance(key, Integral) for key in self.rows) + 1
            return self._rows_of(shape[:dropped]).shape + shape[dropped:]
        return self.structure.shape(self.tensor) if self.crop is None else self.crop.shape

    @property
    def dtype(self) -> Any:
        return self._as_tensor("dtype")

    @property
    def nbytes(self) -> int:
        return sum(map(self._nbytes, self.needed))

    def _nbytes(self, tensor: int) -> int:
        spec, crop = self.structure.specs[tensor], self.crop_of(tensor)
        if crop is not None and tensor in self.structure.expansions:
            crop = self.source(tensor, crop)[0]
        return framework(spec[0]).in_elements(spec)[0] * math.prod(crop.shape if crop else spec[2])
