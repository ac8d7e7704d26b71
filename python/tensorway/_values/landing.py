"""Decides where each tensor of one part of a value lands, before any byte moves."""

import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorway._values import shards
from tensorway._values.crop import Crop
from tensorway._values.dense import Memory, Spec, framework
from tensorway._values.parts import Part
from tensorway._values.places import Place, find_tensors, replace, spell
from tensorway._values.unpack import Leaves

if TYPE_CHECKING:
    from tensorway._native import Block

_FLOAT32 = ("float32", "<f4")


@dataclasses.dataclass(slots=True)
class Want:
    """Elements of one of a value's tensors, and the tensor that they are to fill."""

    tensor: int
    crop: Crop | None
    """``None`` for all of a buffer as it is, in which case `memory` is in travelling order."""
    cast: str | None
    name: str
    spec: Spec
    """What is to land."""
    into: Any = None
    memory: Memory = (0, 0)

    @property
    def nbytes(self) -> int:
        return framework(self.spec[0]).in_elements(self.spec)[0] * math.prod(self.spec[2])

    def aim(self, into: Any) -> None:
        """Raises `ValueError` if it does not fit."""
        owner = framework(self.spec[0])
        self.memory = (owner.target if self.crop is None else owner.window)(into, self.spec)
        self.into = into


Aimed: TypeAlias = dict[Hashable, list[Want]]
"""The different targets that the same elements of one value have. Only the first is sent to."""


class Landing:
    """One entry of a get. Those of its `wants` that have no `into` are for the get to allocate."""

    def __init__(self, part: Part, cast: str | None, merged: bool, problems: list[str]) -> None:
        self._part, self._outline, self._problems = part, part.outline, problems
        self._cast, self._merged = cast, merged
        self.wants: list[Want] = []
        self._given: dict[int, Any] = {}
        self._fresh: dict[int, Want] = {}
        self._out: object = None
        # For tensors that are tied in the value but not in `out`.
        self.copies: list[tuple[Want, Want]] = []
        self._others: dict[Place, Any] = {}

    def _want(self, tensor: int, crop: Crop | None, casts: bool, name: str) -> Want:
        spec = self._outline.specs[tensor]
        cast = self._cast if casts and isinstance(spec[1], str) and spec[1] in _FLOAT32 else None
        if crop is None and (cast or self._merged):
            crop = Crop.whole(spec[2])
        if crop is not None:
            spec = framework(spec[0]).respec(spec, crop.shape, cast)
        return Want(tensor, crop, cast, name, spec)

    def match(self, root: str, out: object, aimed: Aimed) -> None:
        """Aims at the tensors of `out`, and adds them to `aimed`."""
        tensors, places = find_tensors(out), self._part.places
        if not (tensors or places or (isinstance(out, dict) and not out)) and self._part.nbytes:
            self._problems.append(
                f"{root} has no tensor in a dict, list, tuple or dataclass, so nothing would land "
                "in it; for a module, put and get its state_dict()"
            )
        self._problems += [
            f"{spell(root, place)} has no dense tensor in the value"
            for place in tensors
            if place not in places
        ]
        self._out = out if () in tensors else None
        for place, tensor in places.items():
            name = spell(root, place)
            try:
                if place not in tensors:
                    raise ValueError("is missing, or is not a tensor")
                local, position = shards.split(tensors[place])
                crop = self._part.crop if position is None else self._box(tensor, local, position)
                want = self._want(tensor, crop, local.itemsize == 2, name)
                want.aim(local)
            except ValueError as error:
                self._problems.append(f"{name} {error}")
                continue
            if self._given.setdefault(tensor, local) is not local:
                self._others[place] = local
            twins = aimed.setdefault((tensor, want.crop, want.cast), [])
            if not twins:
                self.wants.append(want)
            elif any(twin.memory == want.memory for twin in twins):
                continue
            else:
                self.copies.append((want, twins[0]))
            twins.append(want)

    def _box(self, tensor: int, local: Any, position: shards.Position) -> Crop:
        """The elements of `tensor` that a shard in ``out`` stands for."""
        (offset, whole), shape = position, tuple(local.shape)
        crop = self._part.crop or Crop.whole(self._outline.specs[tensor][2])
        start, has = (0,) * len(crop.shape), crop.shape
        if self._part.crop is None:
            start, has = self._outline.shards.get(tensor, (start, has))
        if whole != has:
            raise ValueError(f"is a shard of {list(whole)}, but the value has {list(has)}")
        within = [at - first for at, first in zip(offset, start, strict=True)]
        box = crop.box([0] * len(shape) if 0 in shape else within, shape)
        if box.shape != shape or (min(within, default=0) < 0 and 0 not in shape):
            raise ValueError("lies outside the one shard that this ref has; see tensorway.merge")
        return box

    def add_rest(self, root: str, pooled: bool) -> None:
        """Wants the tensors that ``out`` has not. With `pooled`, the core allocates plain ones."""
        if pooled and self._cast is None:
            return
        for tensor in self._part.needed:
            if tensor not in self._given:
                try:
                    want = self._want(tensor, self._part.crop, True, root)
                except ValueError as error:
                    places = [place for place, at in self._part.places.items() if at == tensor]
                    self._problems.append(f"{spell('value', (*places, ())[0])} {error}")
                    continue
                if want.crop is not None or not pooled:
                    self.wants.append(want)
                    self._fresh[tensor] = want

    def finish(self, blocks: "list[Block] | None") -> Any:
        """`blocks` has what the core has allocated, if this is a whole value of one source."""
        for to, source in self.copies:
            framework(to.spec[0]).copy(to.into, source.into)
        if self._out is not None:
            return self._out
        outline, part = self._outline, self._part

        def first(tensor: int) -> Any:
            if tensor in self._fresh:
                return self._fresh[tensor].into
            spec = outline.specs[tensor]
            return (
                outline.blank(tensor)
                if blocks is None
                else framework(spec[0]).build(spec, blocks[tensor])
            )

        if part.tensor is not None and (part.place or part.crop):
            return first(part.tensor)
        value = part.within(outline.assemble(Leaves(outline.specs, first, self._given).make))
        for place, tensor in self._others.items():
            value = replace(value, place, tensor)
        return value
