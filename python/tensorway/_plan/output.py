"""Decides where each tensor of one part of a value lands, before any byte moves."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorway import _native
from tensorway._devices import placement
from tensorway._plan.parts import Part
from tensorway._values import casts, rows, shards
from tensorway._values.assemble import Leaves
from tensorway._values.crop import Crop
from tensorway._values.dense import PLAIN_TYPES, Memory, Spec, framework
from tensorway._values.expansion import SMALL, Expansion
from tensorway._values.places import (
    Place,
    find_tensors,
    format_path,
    is_module,
    reachable_tensors,
    replace,
)
from tensorway._values.view import Selection, View

if TYPE_CHECKING:
    from tensorway._native import Block

_MAX_LISTED = 20
_SEARCHED = "dicts, lists, tuples, dataclasses, namespaces and modules"


def listed(problems: list[str]) -> str:
    more = len(problems) - _MAX_LISTED
    return "; ".join(problems[:_MAX_LISTED] + [f"and {more} more"] * (more > 0))


@dataclasses.dataclass(slots=True)
class Destination:
    """Elements of one of a value's tensors, and the tensor that they are to fill."""

    tensor: int
    crop: Selection | None
    """``None`` for all of a buffer as it is, in which case `memory` is in travelling order."""
    cast: casts.Cast | None
    name: str
    spec: Spec
    """What is to land."""
    expansion: Expansion | None = None
    """If what lands is only the base of what is wanted."""
    into: Any = None
    memory: Memory = (0, 0)
    view: View | None = None
    """What is wanted of the expanded tensor, if the base could not be cropped to that."""

    @property
    def result(self) -> Any:
        if self.expansion is None:
            return self.into
        expanded = framework(self.spec[0]).expand(self.into, self.expansion)
        return expanded if self.view is None else self.view.apply(expanded)

    @property
    def nbytes(self) -> int:
        return framework(self.spec[0]).in_elements(self.spec)[0] * math.prod(self.spec[2])

    def bind(self, into: Any) -> None:
        """Raises `ValueError` if it does not fit."""
        owner = framework(self.spec[0])
        self.memory = (owner.target if self.crop is None else owner.window)(into, self.spec)
        self.into = into


BoundDestinations: TypeAlias = dict[Hashable, list[Destination]]
"""Destinations for the same elements of a value. The first is read into, and the rest copy it."""


class OutputPlan:
    """One entry of a get. Those of its `dests` that have no `into` are for the get to allocate."""

    def __init__(
        self,
        part: Part,
        cast: str | None,
        merged: bool,
        problems: list[str],
        as_shards: bool = False,
    ) -> None:
        """With `as_shards`, a shard that has no target arrives as a `Shard`, and is no problem."""
        self._part, self._structure, self._problems = part, part.structure, problems
        self._cast, self._merged, self._as_shards = cast, merged, as_shards
        self.dests: list[Destination] = []
        self._given: dict[int, Any] = {}
        self._fresh: dict[int, Destination] = {}
        self._out: object = None
        self._has_out = False
        # For tensors that are tied or expanded in the value but not in `out`.
        self.copies: list[tuple[Destination, Destination]] = []
        self._others: dict[Place, Any] = {}

    def _destination(
        self, tensor: int, crop: Selection | None, dtype: object, name: str
    ) -> Destination:
        """Casts to `dtype` if it can. Raises `ValueError`, whose message is to follow the name."""
        spec, wanted, how = self._structure.specs[tensor], crop, None
        if self._structure.shards or self._structure.expansions:
            crop, how = self._part.source(tensor, crop)
        cast = None if dtype is None else casts.between(spec, dtype)
        if crop is None and (cast or self._merged):
            crop = Crop.whole(spec[2])
        if crop is not None:
            spec = framework(spec[0]).respec(spec, crop.shape, cast[1] if cast else None)
        view = wanted if how and isinstance(wanted, View) else None
        return Destination(tensor, crop, cast, name, spec, how, view=view)

    def match(self, root: str, out: object, bound: BoundDestinations) -> None:
        """Makes a destination of each tensor of `out`, and adds it to `bound`."""
        opaque: list[tuple[Place, Any]] = []
        tensors, places = find_tensors(out, opaque), self._part.places
        self._check_coverage(root, out, tensors, opaque)
        self._out, self._has_out = out if () in tensors else None, True
        specs, located = self._structure.specs, self._locate_plain(tensors)
        for (place, tensor), memory in zip(places.items(), located, strict=True):
            name = format_path(root, place)
            try:
                if memory is not None:
                    local = tensors[place]
                    dest = Destination(tensor, None, None, name, specs[tensor], None, local, memory)
                    source = dest
                elif place in tensors:
                    local, source, dest = self._bind(tensor, tensors[place], name)
                else:
                    raise ValueError("is missing, or is not a tensor")
            except ValueError as error:
                self._problems.append(f"{name} {error}")
                continue
            if self._given.setdefault(tensor, local) is not local:
                self._others[place] = local
            duplicates = bound.setdefault(
                (tensor, source.crop, source.cast, source.expansion, source.view), []
            )
            if not duplicates:
                self.dests.append(source)
                duplicates.append(source)
                if dest is source:
                    continue
                _place_beside(source, local)
            if all(duplicate.memory != dest.memory for duplicate in duplicates):
                self.copies.append((dest, duplicates[0]))
                duplicates.append(dest)

    def _locate_plain(self, tensors: dict[Place, Any]) -> list[Memory | None]:
        """For each place, the memory of its target if that can take a whole buffer as it is."""
        structure, places = self._structure, self._part.places
        is_reshaped = self._part.crop or self._merged or structure.shards or structure.expansions
        if is_reshaped or self._part.rows or self._cast or len(places) == 1:
            return [None] * len(places)
        targets: list[Any] = list(map(tensors.get, places))
        specs = list(map(structure.specs.__getitem__, places.values()))
        located = _native.locate_targets(PLAIN_TYPES, targets, specs)
        found = itertools.compress(targets, located)
        if written := [target for target in found if type(target) is not np.ndarray]:
            from tensorway._values.tensors import mark_written

            mark_written(written)
        return located

    def _bind(self, tensor: int, target: Any, name: str) -> tuple[Any, Destination, Destination]:
        """The target's local tensor, what is to be read, and what is bound to the target.

        The last two differ if an expanded tensor is to be copied into a target that is not.
        """
        local, position = shards.split(target)
        crop = (
            self._part.crop_of(tensor) if position is None else self._box(tensor, local, position)
        )
        dest = source = self._destination(tensor, crop, self._cast and local.dtype, name)
        base = local if source.expansion is None else _base_of(local, source)
        if base is None:
            dest, base = _expanded(source), local
        dest.bind(base)
        return local, source, dest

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
                f"{format_path(root, place)} has no dense tensor in the value" for place in extra
            ]
        # The attributes of tensors and containers matter only if the value has tensors in such
        # places too: a parameter may well carry its gradient buffer.
        if part.tensor is None and sum(1 for _ in part.needed) > len(set(places.values())):
            opaque = [*opaque, ((), out)]
        filled = set(map(id, tensors.values())) if opaque else set()
        for place, holder in opaque:
            if any(id(tensor) not in filled for tensor in reachable_tensors(holder)):
                problems.append(
                    f"{format_path(root, place)}, a {type(holder).__name__}, holds a tensor that "
                    f"would be left as it is: a get fills only those in {_SEARCHED}"
                )
                break

    def _box(self, tensor: int, local: Any, position: shards.Position) -> Selection:
        """The elements of `tensor` that a shard in ``out`` stands for."""
        whole, shape = position[1], tuple(local.shape)
        crop = self._part.crop_of(tensor) or Crop.whole(self._structure.shape(tensor))
        if whole != crop.shape:
            raise ValueError(f"is a shard of {list(whole)}, but the value has {list(crop.shape)}")
        box = shards.part_of(crop, position, shape)
        if box.shape != shape:
            raise ValueError(f"is a shard of {list(shape)}, which is more than {list(whole)}")
        return box

    def add_rest(self, root: str, pooled: bool) -> None:
        """Adds the tensors that ``out`` lacks. With `pooled`, the core allocates plain ones."""
        structure, part = self._structure, self._part
        if pooled and self._cast is None and not structure.shards:
            return
        bound = set(part.places.values()) if self._has_out else ()
        for tensor in part.needed:
            if tensor in bound:
                continue
            try:
                if self._as_shards and tensor in structure.shards:
                    if shards.as_box(structure.shards[tensor]) is None:
                        raise ValueError("is a strided shard, so give the same DTensor as out")
                    dest = Destination(tensor, None, None, root, structure.specs[tensor])
                else:
                    dtype = None if self._cast and tensor in structure.scales else self._cast
                    dest = self._destination(tensor, part.crop_of(tensor), dtype, root)
            except ValueError as error:
                self._problems.append(f"{part.name(tensor)} {error}")
                continue
            if dest.crop is not None or not pooled:
                self.dests.append(dest)
                self._fresh[tensor] = dest

    def finish(self, blocks: "list[Block] | None") -> Any:
        """`blocks` has what the core has allocated, if this is a whole value of one source."""
        for to, source in self.copies:
            framework(to.spec[0]).copy(to.into, source.into if to.expansion else source.result)
        if self._out is not None:
            return self._out
        structure, part = self._structure, self._part

        def first(tensor: int) -> Any:
            if tensor in self._fresh:
                made = self._fresh[tensor].result
                if self._fresh[tensor].expansion and made.nbytes <= SMALL:
                    made = made.copy() if isinstance(made, np.ndarray) else made.contiguous()
            elif blocks is None:
                return structure.placeholder(tensor)
            else:
                spec = structure.specs[tensor]
                made = framework(spec[0]).build(spec, blocks[tensor])
                if tensor in structure.expansions:
                    made = framework(spec[0]).expand(made, structure.expansions[tensor])
            if self._as_shards and tensor in structure.shards:
                # It is given as it is wherever the value has it, since a `Shard` has no aliases.
                position: Any = structure.shards[tensor]
                made = self._given[tensor] = shards.Shard(made, *position)
            return made

        if part.tensor is not None and (part.place or part.crop or self._merged):
            return first(part.tensor)
        value = part.within(structure.assemble(Leaves(structure.specs, first, self._given).make))
        for place, tensor in self._others.items():
            value = replace(value, place, tensor)
        return rows.finish(value, part.rows, part.places) if part.rows else value


def _base_of(target: Any, base: Destination) -> Any:
    """The distinct elements of a target that is broadcast as its value is. Otherwise ``None``."""
    how = base.expansion
    if how is None or base.view or how.strides is not None or tuple(target.shape) != how.shape:
        return None
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    distinct = target[tuple(slice(None if step else 1) for step in strides)]
    return distinct if tuple(distinct.shape) == base.spec[2] else None


def _expanded(base: Destination) -> Destination:
    """What `base` is to be copied into once it has landed."""
    assert base.expansion is not None
    spec = framework(base.spec[0]).respec(base.spec, (base.view or base.expansion).shape, None)
    return Destination(base.tensor, None, None, base.name, spec)


def _place_beside(base: Destination, target: Any) -> None:
    """Has `base` land on the device of `target`, as the reader may have no other."""
    if base.spec[0] != "numpy":
        base.spec = ("torch", *base.spec[1:])
        with placement.use_device(target.device):
            if (tensor := framework("torch").on_device(base.spec)) is not None:
                base.bind(tensor)
