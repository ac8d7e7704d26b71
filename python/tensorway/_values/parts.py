"""What the keys and slices after a ref lead to."""

import functools
import math
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any, TypeAlias

from tensorway._errors import MismatchError
from tensorway._values.crop import Crop
from tensorway._values.dense import framework
from tensorway._values.outline import Outline
from tensorway._values.pack import has_only_placed_tensors
from tensorway._values.places import ATOMS, Place, children, spell

Path: TypeAlias = tuple[Any, ...]
"""What stood between each pair of brackets."""

_MAX_LISTED = 8


class NoPartError(MismatchError, KeyError, IndexError):
    """Users know it as any of its bases."""

    __str__ = Exception.__str__


class NoTensorError(MismatchError, AttributeError):
    """So that ``hasattr(ref, "shape")`` says whether a ref names a tensor."""


def _entries(value: Any) -> dict[Any, Any]:
    return dict(enumerate(value) if isinstance(value, list | tuple) else children(value))


class Part:
    """One dense tensor or a crop of it, or else whatever lies at a place."""

    def __init__(self, outline: Outline, path: Path, root: str) -> None:
        self.outline, self._root, self._path = outline, root, path
        self.place: Place = ()
        self.crop: Crop | None = None
        while self.place not in outline.places and len(self.place) < len(path):
            self.place = (*self.place, self._step(path[len(self.place)]))
        self.tensor = outline.places.get(self.place)
        for depth in range(len(self.place), len(path)):
            assert self.tensor is not None
            try:
                self.crop = (self.crop or Crop.whole(outline.specs[self.tensor][2]))[path[depth]]
            except LookupError as error:
                raise NoPartError(f"{spell(root, path[: depth + 1])} {error}") from None

    def _step(self, key: Any) -> Any:
        hashable = isinstance(key, Hashable) and not isinstance(key, slice | tuple)
        if hashable and (*self.place, key) in self.outline.places:
            return key
        holder = self.within(self.outline.hollow)
        entries = _entries(holder)
        if isinstance(holder, list | tuple) and isinstance(key, Integral):
            key = int(key)
            if -len(holder) <= key < 0:
                return key + len(holder)
        if any(type(known) is type(key) and known == key for known in entries):
            return key
        name, listed = spell(self._root, self.place), list(map(repr, entries))
        if len(listed) > _MAX_LISTED:
            listed[_MAX_LISTED:] = [f"and {len(listed) - _MAX_LISTED} more"]
        has = f"has the keys {', '.join(listed)}" if listed else f"is a {type(holder).__name__}"
        raise NoPartError(f"{spell(name, (key,))} does not exist: {name} {has}")

    def within(self, value: Any) -> Any:
        """This part of the whole value, before any crop."""
        key: Any
        for key in self.place:
            value = value[key] if isinstance(value, dict | list | tuple) else _entries(value)[key]
        return value

    @functools.cached_property
    def places(self) -> dict[Place, int]:
        """The dense tensors of this part, by their places within it."""
        if self.tensor is not None:
            return {(): self.tensor}
        if not self.place:
            return self.outline.places
        depth, places = len(self.place), self.outline.places.items()
        return {place[depth:]: tensor for place, tensor in places if place[:depth] == self.place}

    @functools.cached_property
    def needed(self) -> Iterable[int]:
        """The tensors that it takes to make this part."""
        if self.tensor is not None or (self.place and self._hides_nothing()):
            return dict.fromkeys(self.places.values())
        return range(len(self.outline.specs))

    def _hides_nothing(self) -> bool:
        value = self.within(self.outline.hollow)
        return self._is_plain(value, (), set()) and has_only_placed_tensors(value)

    def _is_plain(self, value: Any, place: Place, above: set[int]) -> bool:
        """Whether `value` is made of containers, tensors and atoms, attributes aside."""
        if type(value) in ATOMS or place in self.places:
            return True
        entries = _entries(value)
        if id(value) in above or not (entries or isinstance(value, dict | list | tuple)):
            return False
        inner = above | {id(value)}
        return all(self._is_plain(child, (*place, key), inner) for key, child in entries.items())

    def keys(self) -> list[Hashable]:
        value = None if self.tensor is not None else self.within(self.outline.hollow)
        if not (keys := list(_entries(value))) and not isinstance(value, dict | list | tuple):
            raise MismatchError(
                f"{spell(self._root, self._path)} is not a container, and has no keys"
            )
        return keys

    def _as_tensor(self, attribute: str) -> Any:
        value = (
            self.within(self.outline.hollow)
            if self.tensor is None
            else self.outline.blank(self.tensor)
        )
        if not hasattr(value, attribute):
            name, kind = spell(self._root, self._path), type(value).__name__
            raise NoTensorError(f"{name} is a {kind}, which has no {attribute}")
        return getattr(value, attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.tensor is None:
            return tuple(self._as_tensor("shape"))
        return self.outline.specs[self.tensor][2] if self.crop is None else self.crop.shape

    @property
    def dtype(self) -> Any:
        return self._as_tensor("dtype")

    @property
    def nbytes(self) -> int:
        specs = [self.outline.specs[tensor] for tensor in self.needed]
        return sum(
            framework(spec[0]).in_elements(spec)[0]
            * math.prod(self.crop.shape if self.crop else spec[2])
            for spec in specs
        )
