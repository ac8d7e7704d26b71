"""Presents the shards of many ranks as one value."""

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorway import _native
from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._merge import consistency
from tensorway._plan.output import listed
from tensorway._plan.structure import MergedStructure, SourceStructure
from tensorway._reading import Value, fetch_structures, peek
from tensorway._ref import Ref, as_refs
from tensorway._runtime.settings import Seconds, seconds
from tensorway._values import shards
from tensorway._values.dense import Spec, framework
from tensorway._values.places import Place, format_path

if TYPE_CHECKING:
    from tensorway._native import _Shard


def merge(refs: Sequence[Ref], *, timeout: Seconds | None = None) -> Ref:
    """One ref to the whole tensors of which `refs` hold shards.

        whole = tw.merge(ray.get([rank.put_weights.remote() for rank in trainers]))
        tw.get(whole, out=model.state_dict())   # plain tensors, DTensors or Shards, in any layout

    A shard is a DTensor or a :class:`Shard`. A plain tensor is a shard that covers the whole.
    Shards with the same offset and shape are replicas. A get reads the first, and turns to another
    if its rank dies. The merged value has the keys of all the refs.

    Raises:
        MismatchError: Shards leave a gap, overlap with different extents, or disagree on dtype or
            global shape; or the refs' labels, other entries or scalar tensors differ in more than
            the number of a rank. The message names each such key.
    """
    given = as_refs(refs, "merge takes a list of Refs")
    tickets = [ref._whole for ref in given if ref._whole is not None]
    if not tickets or len(tickets) < len(given) or len(set(tickets)) < len(tickets):
        raise MismatchError("merge takes one or more different refs, each just as put returned it")
    limit, started = seconds("timeout", timeout), time.monotonic()
    structures = fetch_structures(tickets, limit)
    entries = _entries(structures)
    keys = {
        skeleton: frozenset((place, value is None) for place, value in found.items())
        for skeleton, (_, found) in entries.items()
    }
    # Most ranks have their tensors in the same places, so one of them can represent them all.
    kinds: dict[object, list[int]] = {}
    for at, structure in enumerate(structures):
        kinds.setdefault((_kind(structure), keys.get(structure.skeleton)), []).append(at)
    groups = list(kinds.values())
    combined = MergedStructure([structures[group[0]] for group in groups])
    combined.assemble(lambda tensor: None)
    held: list[list[tuple[int, int]]] = [[]] * len(structures)
    for group in groups:
        buffers = _held(structures[group[0]], combined, group[0])
        for at in group:
            held[at] = buffers
    boxes_of = functools.cache(_boxes)

    def boxes(structure: SourceStructure, buffers: list[tuple[int, int]]) -> "list[_Shard]":
        specs, position, replica = structure.specs, structure.shards.get, structure.replicas.get
        return [
            (tensor, at, form, box, replica(at))
            for tensor, at in buffers
            for form, box in boxes_of(specs[at], position(at))
        ]

    merged = _native.Merged.build(
        tickets, groups, len(combined.specs), map(boxes, structures, held)
    )
    places = {tensor: place for place, tensor in reversed(combined.places.items())}
    if isinstance(merged, list):
        problems = [f"{format_path('value', places[tensor])} {why}" for tensor, why in merged]
        raise MismatchError(f"cannot merge: {listed(problems)}")

    left = None if limit is None else max(started + limit - time.monotonic(), 0)
    counters = {
        tensor: place
        for tensor, place in places.items()
        if consistency.is_counter(combined.specs[tensor])
        and not (place and consistency.names_a_rank(place[-1]))
    }
    problems = consistency.entries(entries.values(), combined.places)
    problems += _compare(counters, tickets, structures, held, left)
    problems = [f"{listed(problems)} ({consistency.REMEDY})"] if problems else []
    problems += consistency.labels(zip((ticket.label for ticket in tickets), held, strict=True))
    if problems:
        raise MismatchError(f"cannot merge refs that differ: {'; '.join(problems)}")
    return Ref(Value(merged, tuple(hold for ref in given for hold in ref._value.holds)))


def _entries(structures: list[SourceStructure]) -> dict[object, tuple[int, dict[Place, Any]]]:
    """For each skeleton, its first ref and its entries. Nothing if there is only one."""
    first = {structure.skeleton: at for at, structure in reversed(list(enumerate(structures)))}
    if len(first) == 1:
        return {}
    return {
        structures[at].skeleton: (at, structures[at].entries()) for at in sorted(first.values())
    }


def _compare(
    counters: dict[int, Place],
    tickets: list[_native.Ticket],
    structures: list[SourceStructure],
    held: list[list[tuple[int, int]]],
    timeout: float | None,
) -> list[str]:
    """Fetches every replica of these tiny tensors, and names those whose replicas differ."""
    replicas: dict[int, list[tuple[int, int, Spec]]] = {}
    for index, structure in enumerate(structures if counters else ()):
        for tensor, at in held[index]:
            if tensor in counters and at not in structure.shards:
                replicas.setdefault(tensor, []).append((index, at, structure.specs[at]))
    wanted = {tensor: each for tensor, each in replicas.items() if len(each) > 1}
    if not wanted:
        return []
    blocks = iter(peek(tickets, [one for each in wanted.values() for one in each], timeout))
    problems = []
    for tensor, each in wanted.items():
        distinct: dict[bytes, tuple[int, Spec, _native.Block]] = {}
        for (index, _, spec), block in zip(each, blocks, strict=False):
            distinct.setdefault(bytes(memoryview(block)), (index, spec, block))
        if len(distinct) > 1:
            with placement.use_device("cpu"):
                both = [
                    (index, framework(spec[0]).build(spec, block).tolist())
                    for index, spec, block in list(distinct.values())[:2]
                ]
            problems.append(consistency.difference(counters[tensor], *both))
    return problems


def _kind(structure: SourceStructure) -> object:
    """Groups sources by layout. An empty shard hides its ties, so it is part of the key."""
    specs = structure.specs
    empty = tuple(at for at, spec in enumerate(specs) if 0 in spec[2])
    return structure.layout, len(specs), empty, tuple(structure.expansions.items())


def _held(
    structure: SourceStructure, combined: MergedStructure, index: int
) -> list[tuple[int, int]]:
    """The buffer of each tensor that a source has."""
    if len(set(structure.places.values())) < len(structure.specs):
        raise MismatchError(
            f"cannot merge refs[{index}]: it has a tensor that is not dense, or not in a dict, a "
            "list or a tuple"
        )
    return list({combined.places[place]: at for place, at in structure.places.items()}.items())


def _boxes(spec: Spec, position: shards.Position | None) -> list[tuple[Any, Any]]:
    """The third and fourth fields of a `_Shard`, for each box that a buffer holds."""
    owner = framework(spec[0])
    dtype, strides = str(owner.dtype(spec)), owner.in_elements(spec)[1]
    if position is None:
        return [((dtype, spec[2], strides), None)]
    return [
        ((dtype, shape, strides), (offset, position[1], start))
        for offset, shape, start in shards.boxes(position, spec[2], strides)
    ]
