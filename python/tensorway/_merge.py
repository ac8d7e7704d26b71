"""Presents the shards of many ranks as one value."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorway import _native
from tensorway._errors import MismatchError
from tensorway._reading import Value, listed, outlines
from tensorway._ref import Ref, as_refs
from tensorway._settings import Seconds, seconds
from tensorway._values.dense import Spec, framework
from tensorway._values.outline import Single, Union
from tensorway._values.places import spell

if TYPE_CHECKING:
    from tensorway._native import _Shard


def merge(refs: Sequence[Ref], *, timeout: Seconds | None = None) -> Ref:
    """One ref to the whole tensors of which `refs` hold shards. No tensor moves.

        whole = tw.merge(ray.get([rank.put_weights.remote() for rank in trainers]))
        tw.get(whole, out=model.state_dict())   # plain tensors, DTensors or Shards, in any layout

    A shard is a DTensor or a :class:`Shard`. A plain tensor is a shard that covers the whole.
    Shards with the same offset and shape are taken for replicas, and a get reads just one of them.
    The merged value has the keys of all the refs.

    Raises:
        MismatchError: Shards leave a gap, overlap with different extents, or disagree on dtype or
            global shape. The message names each such key.
    """
    given = as_refs(refs, "merge takes a list of Refs")
    tickets = [ref._whole for ref in given if ref._whole is not None]
    if not tickets or len(tickets) < len(given) or len(set(tickets)) < len(tickets):
        raise MismatchError("merge takes one or more different refs, each just as put returned it")
    singles = outlines(tickets, seconds("timeout", timeout))
    # Most ranks have their tensors in the same places, and one of those can speak for them all.
    first: dict[object, int] = {}
    keys = _keys(singles)
    speakers = [
        first.setdefault((_kind(single), keys[single.skeleton]), at)
        for at, single in enumerate(singles)
    ]
    describers = list(first.values())
    union = Union([singles[at] for at in describers])
    union.assemble(lambda tensor: None)
    held = {at: _held(singles[at], union, at) for at in describers}
    form = functools.cache(_form)

    def shards(single: Single, speaker: int) -> "list[_Shard]":
        specs, positions = single.specs, single.shards
        return [(tensor, at, form(specs[at]), positions.get(at)) for tensor, at in held[speaker]]

    count = len(union.specs)
    merged = _native.Merged.build(tickets, describers, count, map(shards, singles, speakers))
    if isinstance(merged, list):
        places = {tensor: place for place, tensor in reversed(union.places.items())}
        problems = [f"{spell('value', places[tensor])} {why}" for tensor, why in merged]
        raise MismatchError(f"cannot merge: {listed(problems)}")
    return Ref(Value(merged, tuple(hold for ref in given for hold in ref._value.holds)))


def _keys(singles: list[Single]) -> dict[object, object]:
    """What tells each skeleton's keys from the others'. Most often there is only one."""
    samples = {single.skeleton: single for single in singles}
    if len(samples) == 1:
        return dict.fromkeys(samples)
    return {skeleton: single.keys_beside_tensors() for skeleton, single in samples.items()}


def _kind(single: Single) -> object:
    """Ranks that hold nothing of a tensor say nothing of its ties, so they speak for no others."""
    specs = single.specs
    return single.layout, len(specs), tuple(at for at, spec in enumerate(specs) if 0 in spec[2])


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
