"""Collectives that a driver runs on refs, with the data staying on the actors.

    from tensorway.ray import collective

    gradients = [worker.gradients.remote(batch) for worker, batch in zip(workers, batches)]
    averaged = collective.allreduce(gradients, workers, op="avg")
    for worker, gradient in zip(workers, averaged):
        worker.step.remote(gradient)

Each call returns at once with a Ray Direct Transport ref for each actor, takes refs that are not
ready yet, and changes no input. ``actors[i]`` is rank ``i``, and contributes ``refs[i]``. The
actors' class needs ``enable_tensor_transport=True``, or a method with a ``tensor_transport``.

A value is a tensor, an array, or dicts, lists, tuples and dataclasses of them. Gathering and
splitting work on the first dimension of each tensor. A ``root`` is one of the actors, or its
index. An ``op`` is a name that :meth:`tensorway.Group.allreduce` takes, or a ``ReduceOp``.
"""

from collections.abc import Sequence
from typing import Any

import ray

from tensorway._collective.operands import op_name
from tensorway._compat.ray import hooks as _hooks
from tensorway._compat.ray import runtime as _runtime
from tensorway._errors import ConfigError
from tensorway.ray._driver_ops import checks
from tensorway.ray._driver_ops.ops import Call, Kind
from tensorway.ray._rdt import caller
from tensorway.ray.collective._submit import submit

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "gather",
    "reduce",
    "reducescatter",
    "scatter",
]

_hooks.require("collective")


def broadcast(
    ref: Any, actors: Sequence[Any], *, root: Any = None, device: object = None
) -> list[Any]:
    """Gives every actor its own copy of any value.

        copies = collective.broadcast(trainer.weights.remote(), samplers)

    If an actor holds ``ref`` under Ray Direct Transport, it sends the value, whether or not it is
    one of ``actors``. Otherwise the first actor fetches the value and sends it. ``root`` chooses
    another to do so. ``device`` says where torch tensors land, as in :func:`tensorway.get`.
    """
    members = checks.distinct_actors("actors", actors)
    if not isinstance(ref, ray.ObjectRef):
        raise TypeError(f"ref must be an ObjectRef, not {type(ref).__name__}")
    if root is None:
        holder = caller.holder(ref)
        # The caller's own tasks could not start until it has returned.
        if holder is not None and holder not in members and not _runtime.is_caller(holder):
            refs = [None] * len(members) + [ref]
            return submit(Call("broadcast", len(members), device=device), refs, members, holder)
        root = holder if holder in members else 0
    return _call("broadcast", [ref] * len(members), members, root=root, device=device)


def allreduce(refs: Sequence[Any], actors: Sequence[Any], *, op: Any = "sum") -> list[Any]:
    """Gives every actor the reduction of all values, with the same bits."""
    return _call("allreduce", refs, actors, op=op_name(op))


def reduce(
    refs: Sequence[Any], actors: Sequence[Any], *, root: Any = 0, op: Any = "sum"
) -> list[Any]:
    """Gives the root the reduction of all values, and each other actor its own value back."""
    return _call("reduce", refs, actors, root=root, op=op_name(op))


def allgather(refs: Sequence[Any], actors: Sequence[Any]) -> list[Any]:
    """Gives every actor all values, joined along the first dimension in the order of the ranks."""
    return _call("allgather", refs, actors)


def gather(refs: Sequence[Any], actors: Sequence[Any], *, root: Any = 0) -> list[Any]:
    """Like :func:`allgather` for the root. Each other actor gets its own value back."""
    return _call("gather", refs, actors, root=root)


def reducescatter(refs: Sequence[Any], actors: Sequence[Any], *, op: Any = "sum") -> list[Any]:
    """Splits the rows of the reduction of all values evenly between the actors."""
    return _call("reducescatter", refs, actors, op=op_name(op))


def scatter(refs: Any, actors: Sequence[Any], *, root: Any = 0, device: object = None) -> list[Any]:
    """Splits the rows of the root's value evenly between the actors.

    ``refs`` is the root's ref alone, or a ref for each actor, of which the others' are ignored.
    ``device`` is as in :func:`broadcast`.
    """
    if isinstance(refs, ray.ObjectRef):
        refs = [refs] * len(checks.distinct_actors("actors", actors))
    return _call("scatter", refs, actors, root=root, device=device)


def alltoall(refs: Sequence[Any], actors: Sequence[Any]) -> list[Any]:
    """Splits the rows of each value evenly, and gives actor ``i`` every value's part ``i``."""
    return _call("alltoall", refs, actors)


def _call(kind: Kind, refs: Any, actors: Any, **given: Any) -> list[Any]:
    members = checks.distinct_actors("actors", actors)
    inputs = checks.listed("refs", refs, ray.ObjectRef, "an ObjectRef")
    if len(inputs) != len(members):
        raise ConfigError(f"refs has {len(inputs)} entries, but actors has {len(members)}")
    root = checks.root_rank(given["root"], "actors", members) if "root" in given else None
    call = Call(kind, root, given.get("op"), given.get("device"))
    return submit(call, [ref if call.reads(i) else None for i, ref in enumerate(inputs)], members)
