"""Decides where each tensor of one part of a value lands, before any byte moves."""

import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._values import shards
from tensorway._values.crop import Crop
from tensorway._values.dense import Memory, Spec, framework
from tensorway._values.expansion import Expansion
from tensorway._values.outline import Single
from tensorway._values.parts import Part
from tensorway._values.places import (
    Place,
    find_tensors,
    is_module,
    reachable_tensors,
    replace,
    spell,
)
from tensorway._values.unpack import Leaves

if TYPE_CHECKING:
    from tensorway._native import Block

_FLOAT32 = ("float32", "<f4")
_MAX_LISTED = 20
_SEARCHED = "dicts, lists, tuples, dataclasses, namespaces and modules"


def listed(problems: list[str]) -> str:
    more = len(problems) - _MAX_LISTED
    return "; ".join(problems[:_MAX_LISTED] + [f"and {more} more"] * (more > 0))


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
    expansion: Expansion | None = None
    """If what lands is only the base of what is wanted."""
    into: Any = None
    memory: Memory = (0, 0)

    @property
    def result(self) -> Any:
        if self.expansion is None:
            return self.into
        return framework(self.spec[0]).expand(self.into, self.expansion)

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

    def __init__(
        self,
        part: Part,
        cast: str | None,
        merged: bool,
        problems: list[str],
        as_shards: bool = False,
    ) -> None:
        """With `as_shards`, a shard that has no target arrives as a `Shard`, and is no problem."""
        self._part, self._outline, self._problems = part, part.outline, problems
        self._cast, self._merged, self._as_shards = cast, merged, as_shards
        self.wants: list[Want] = []
        self._given: dict[int, Any] = {}
        self._fresh: dict[int, Want] = {}
        self._out: object = None
        self._has_out = False
        # For tensors that are tied or expanded in the value but not in `out`.
        self.copies: list[tuple[Want, Want]] = []
        self._others: dict[Place, Any] = {}

    def _want(self, tensor: int, crop: Crop | None, casts: bool, name: str) -> Want:
        """Raises `ValueError` with the end of a sentence."""
        spec, how = self._outline.specs[tensor], None
        if self._outline.shards or self._outline.expansions:
            crop, how = self._part.source(tensor, crop)
        cast = self._cast if casts and isinstance(spec[1], str) and spec[1] in _FLOAT32 else None
        if crop is None and (cast or self._merged):
            crop = Crop.whole(spec[2])
        if crop is not None:
            spec = framework(spec[0]).respec(spec, crop.shape, cast)
        return Want(tensor, crop, cast, name, spec, how)

    def match(self, root: str, out: object, aimed: Aimed) -> None:
        """Aims at the tensors of `out`, and adds them to `aimed`."""
        opaque: list[tuple[Place, Any]] = []
        tensors, places = find_tensors(out, opaque), self._part.places
        self._check_coverage(root, out, tensors, opaque)
        self._out, self._has_out = out if () in tensors else None, True
        for place, tensor in places.items():
            name = spell(root, place)
            try:
                if place not in tensors:
                    raise ValueError("is missing, or is not a tensor")
                local, position = shards.split(tensors[place])
                crop = self._part.crop if position is None else self._box(tensor, local, position)
                want = source = self._want(tensor, crop, local.itemsize == 2, name)
                if source.expansion is not None:
                    want = _expanded(source)
                want.aim(local)
            except ValueError as error:
                self._problems.append(f"{name} {error}")
                continue
            if self._given.setdefault(tensor, local) is not local:
                self._others[place] = local
            twins = aimed.setdefault((tensor, source.crop, source.cast, source.expansion), [])
            if not twins:
                self.wants.append(source)
                twins.append(source)
                if want is source:
                    continue
                _place_beside(source, local)
            if all(twin.memory != want.memory for twin in twins):
                self.copies.append((want, twins[0]))
                twins.append(want)

    def _check_coverage(
        self, root: str, out: object, tensors: dict[Place, Any], opaque: list[tuple[Place, Any]]
    ) -> None:
        """Refuses an ``out`` that has a tensor which the get would leave as it is."""
        part, places, problems = self._part, self._part.places, self._problems
        if not (tensors or places or (isinstance(out, dict) and not out)) and part.nbytes:
            problems.append(f"{root} has no tensor in {_SEARCHED}, so nothing would land in it")
            return
        if extra := [place for place in tensors if place not in places]:
            if is_module(out):
                problems.append(f"{root} is a module; for a state_dict, give its state_dict()")
            problems += [
                f"{spell(root, place)} has no dense tensor in the value" for place in extra
            ]
        # The attributes of tensors and containers matter only if the value has tensors in such
        # places too: a parameter may well carry its gradient buffer.
        if part.tensor is None and sum(1 for _ in part.needed) > len(set(places.values())):
            opaque = [*opaque, ((), out)]
        filled = set(map(id, tensors.values())) if opaque else set()
        for place, holder in opaque:
            if any(id(tensor) not in filled for tensor in reachable_tensors(holder)):
                problems.append(
                    f"{spell(root, place)}, a {type(holder).__name__}, holds a tensor that would "
                    f"be left as it is: a get fills only those in {_SEARCHED}"
                )
                break

    def _box(self, tensor: int, local: Any, position: shards.Position) -> Crop:
        """The elements of `tensor` that a shard in ``out`` stands for."""
        (offset, whole), shape = position, tuple(local.shape)
        crop = self._part.crop or Crop.whole(self._outline.shape(tensor))
        if whole != crop.shape:
            raise ValueError(f"is a shard of {list(whole)}, but the value has {list(crop.shape)}")
        box = crop.box([0] * len(shape) if 0 in shape else offset, shape)
        if box.shape != shape:
            raise ValueError(f"is a shard of {list(shape)}, which is more than {list(whole)}")
        return box

    def add_rest(self, root: str, pooled: bool) -> None:
        """Wants the tensors that ``out`` has not. With `pooled`, the core allocates plain ones."""
        outline, part = self._outline, self._part
        if pooled and self._cast is None and not outline.shards:
            return
        aimed = set(part.places.values()) if self._has_out else ()
        for tensor in part.needed:
            if tensor in aimed:
                continue
            try:
                if self._as_shards and tensor in outline.shards:
                    want = Want(tensor, None, None, root, outline.specs[tensor])
                else:
                    want = self._want(tensor, part.crop, True, root)
            except ValueError as error:
                self._problems.append(f"{part.name(tensor)} {error}")
                continue
            if want.crop is not None or not pooled:
                self.wants.append(want)
                self._fresh[tensor] = want

    def finish(self, blocks: "list[Block] | None") -> Any:
        """`blocks` has what the core has allocated, if this is a whole value of one source."""
        for to, source in self.copies:
            framework(to.spec[0]).copy(to.into, source.result)
        if self._out is not None:
            return self._out
        outline, part = self._outline, self._part

        def first(tensor: int) -> Any:
            if tensor in self._fresh:
                made = self._fresh[tensor].result
            elif blocks is None:
                return outline.blank(tensor)
            else:
                spec = outline.specs[tensor]
                made = framework(spec[0]).build(spec, blocks[tensor])
                if tensor in outline.expansions:
                    made = framework(spec[0]).expand(made, outline.expansions[tensor])
            if self._as_shards and tensor in outline.shards:
                # It is given as it is wherever the value has it, since a `Shard` has no aliases.
                made = self._given[tensor] = shards.Shard(made, *outline.shards[tensor])
            return made

        if part.tensor is not None and (part.place or part.crop or self._merged):
            return first(part.tensor)
        value = part.within(outline.assemble(Leaves(outline.specs, first, self._given).make))
        for place, tensor in self._others.items():
            value = replace(value, place, tensor)
        return value


def _expanded(base: Want) -> Want:
    """What `base` is to be copied into once it has landed."""
    assert base.expansion is not None
    spec = framework(base.spec[0]).respec(base.spec, base.expansion.shape, None)
    return Want(base.tensor, None, None, base.name, spec)


def _place_beside(base: Want, target: Any) -> None:
    """Has `base` land on the device of `target`, as the reader may have no other."""
    if base.spec[0] != "numpy":
        base.spec = ("torch", *base.spec[1:])
        with placement.placing(target.device):
            if (tensor := framework("torch").on_device(base.spec)) is not None:
                base.aim(tensor)


def unpack(meta: bytes, blocks: "list[Block]") -> Any:
    """The whole value of one source that has shards or expanded tensors, from its `blocks`."""
    problems: list[str] = []
    landing = Landing(Part(Single(meta), (), "ref"), None, False, problems)
    landing.add_rest("ref", pooled=True)
    if problems:
        raise MismatchError(listed(problems))
    return landing.finish(blocks)
