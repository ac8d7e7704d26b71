"""Presents the shards of many ranks as one value."""

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorway import _agreement, _native
from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._reading import Value, outlines, peek
from tensorway._ref import Ref, as_refs
from tensorway._settings import Seconds, seconds
from tensorway._values.dense import Spec, framework
from tensorway._values.landing import listed
from tensorway._values.outline import Single, Union
from tensorway._values.places import Place, spell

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
    singles = outlines(tickets, limit)
    entries = _entries(singles)
    keys = {
        skeleton: frozenset((place, value is None) for place, value in found.items())
        for skeleton, (_, found) in entries.items()
    }
    # Most ranks have their tensors in the same places, and any of those can speak for them all.
    kinds: dict[object, list[int]] = {}
    for at, single in enumerate(singles):
        kinds.setdefault((_kind(single), keys.get(single.skeleton)), []).append(at)
    groups = list(kinds.values())
    union = Union([singles[group[0]] for group in groups])
    union.assemble(lambda tensor: None)
    held: list[list[tuple[int, int]]] = [[]] * len(singles)
    for group in groups:
        buffers = _held(singles[group[0]], union, group[0])
        for at in group:
            held[at] = buffers
    form = functools.cache(_form)

    def shards(single: Single, buffers: list[tuple[int, int]]) -> "list[_Shard]":
        specs, position, replica = single.specs, single.shards.get, single.replicas.get
        return [(tensor, at, form(specs[at]), position(at), replica(at)) for tensor, at in buffers]

    merged = _native.Merged.build(tickets, groups, len(union.specs), map(shards, singles, held))
    places = {tensor: place for place, tensor in reversed(union.places.items())}
    if isinstance(merged, list):
        problems = [f"{spell('value', places[tensor])} {why}" for tensor, why in merged]
        raise MismatchError(f"cannot merge: {listed(problems)}")

    left = None if limit is None else max(started + limit - time.monotonic(), 0)
    counters = {
        tensor: place
        for tensor, place in places.items()
        if _agreement.is_counter(union.specs[tensor])
        and not (place and _agreement.names_a_rank(place[-1]))
    }
    problems = _agreement.entries(entries.values(), union.places)
    problems += _compare(counters, tickets, singles, held, left)
    problems = [f"{listed(problems)} ({_agreement.REMEDY})"] if problems else []
    problems += _agreement.labels(zip((ticket.label for ticket in tickets), held, strict=True))
    if problems:
        raise MismatchError(f"cannot merge refs that differ: {'; '.join(problems)}")
    return Ref(Value(merged, tuple(hold for ref in given for hold in ref._value.holds)))


def _entries(singles: list[Single]) -> dict[object, tuple[int, dict[Place, Any]]]:
    """For each skeleton, its first ref and its entries. Nothing if there is only one."""
    first = {single.skeleton: at for at, single in reversed(list(enumerate(singles)))}
    if len(first) == 1:
        return {}
    return {singles[at].skeleton: (at, singles[at].entries()) for at in sorted(first.values())}


def _compare(
    counters: dict[int, Place],
    tickets: list[_native.Ticket],
    singles: list[Single],
    held: list[list[tuple[int, int]]],
    timeout: float | None,
) -> list[str]:
    """Fetches every replica of these tiny tensors, and names those whose replicas differ."""
    replicas: dict[int, list[tuple[int, int, Spec]]] = {}
    for index, single in enumerate(singles if counters else ()):
        for tensor, at in held[index]:
            if tensor in counters and at not in single.shards:
                replicas.setdefault(tensor, []).append((index, at, single.specs[at]))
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
            with placement.placing("cpu"):
                both = [
                    (index, framework(spec[0]).build(spec, block).tolist())
                    for index, spec, block in list(distinct.values())[:2]
                ]
            problems.append(_agreement.difference(counters[tensor], *both))
    return problems


def _kind(single: Single) -> object:
    """Ranks that hold nothing of a tensor say nothing of its ties, so they speak for no others."""
    specs = single.specs
    empty = tuple(at for at, spec in enumerate(specs) if 0 in spec[2])
    return single.layout, len(specs), empty, tuple(single.expansions.items())


def _held(single: Single, union: Union, index: int) -> list[tuple[int, int]]:
    """The buffer of each tensor that a source has."""
    if len(set(single.places.values())) < len(single.specs):
        raise MismatchError(
            f"cannot merge refs[{index}]: it has a tensor that is not dense, or not in a dict, a "
            "list or a tuple"
        )
    return list({union.places[place]: at for place, at in single.places.items()}.items())


def _form(spec: Spec) -> tuple[str, Sequence[int], Sequence[int]]:
    owner = framework(spec[0])
    return str(owner.dtype(spec)), spec[2], owner.in_elements(spec)[1]
