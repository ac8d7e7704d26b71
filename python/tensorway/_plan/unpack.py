"""Rebuilds a whole value of one source around the memory that its tensors were read into."""

import operator
import pickle
from typing import TYPE_CHECKING, Any

from tensorway._errors import MismatchError
from tensorway._plan.output import OutputPlan, listed
from tensorway._plan.parts import Part
from tensorway._plan.structure import SourceStructure
from tensorway._values import collector
from tensorway._values.assemble import Leaves, assemble
from tensorway._values.dense import Spec, framework

if TYPE_CHECKING:
    from tensorway._native import Block


def unpack(meta: bytes, blocks: "list[Block]", landed: dict[int, Any] | None = None) -> Any:
    """`landed` has the caller's own tensor for each buffer that went into one."""
    specs, skeleton, _, *rest = pickle.loads(meta)
    if rest:  # It has shards or expanded tensors.
        return _unpack_with_plan(meta, blocks)
    if landed:

        def build(buffer: int) -> Any:
            return framework(specs[buffer][0]).build(specs[buffer], blocks[buffer])

        return assemble(skeleton, Leaves(specs, build, landed).make)
    if skeleton is None:
        return framework(specs[0][0]).build(specs[0], blocks[0])
    with collector.paused_for(len(specs)):
        tensors = _build_all(specs, blocks)
        if isinstance(skeleton, list) and len(skeleton) == len(specs):
            return tensors
        return assemble(skeleton, Leaves(specs, tensors.__getitem__, {}).make)


def _build_all(specs: list[Spec], blocks: "list[Block]") -> list[Any]:
    """Equal specs are mostly one object, and the loops over all of them run in C."""
    ids = list(map(id, specs))
    distinct = dict(zip(ids, specs, strict=True))
    builders = {key: framework(spec[0]).builder(spec) for key, spec in distinct.items()}
    return list(map(operator.call, map(builders.__getitem__, ids), blocks))


def _unpack_with_plan(meta: bytes, blocks: "list[Block]") -> Any:
    """The whole value of one source that has shards or expanded tensors, from its `blocks`."""
    problems: list[str] = []
    output = OutputPlan(Part(SourceStructure(meta), (), "ref"), None, False, problems)
    output.add_rest("ref", pooled=True)
    if problems:
        raise MismatchError(listed(problems))
    return output.finish(blocks)
