"""Each collective on whole values, out of place, as one rank runs it."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensorway._collective.operands import plain_tensor
from tensorway._errors import MismatchError
from tensorway.ray._driver_ops.flat_value import FlatValue, Input, Shape, library
from tensorway.ray._driver_ops.group import ActorGroup

Kind: TypeAlias = Literal[
    "broadcast",
    "scatter",
    "allreduce",
    "reduce",
    "allgather",
    "gather",
    "reducescatter",
    "alltoall",
]

# Up to this size, malloc reuses memory that is already mapped, so the pool gains nothing.
_SMALL = 64 << 10


@dataclass(frozen=True)
class Call:
    kind: Kind
    root: int | None = None
    op: str | None = None
    device: object = None
    """Where the root's torch tensors are to land, in a broadcast or a scatter."""

    def reads(self, rank: int) -> bool:
        """Whether this rank's value matters."""
        return rank == self.root or self.kind not in ("broadcast", "scatter")


def run(
    group: ActorGroup, call: Call, given: Input | Exception | None, keep: bool = True
) -> FlatValue | None:
    """This rank's result, or None where that is its own input or it does not `keep` one.

    `given` is an exception if the rank has failed to make its value. All ranks then raise that.
    """
    if call.kind in ("broadcast", "scatter"):
        return _from_root(group, call, given, keep)
    if not isinstance(given, Input):
        group.agree(given)
        raise AssertionError("a rank that has no value has a failure")
    try:
        signature, arguments, result = _prepare(group, call, given)
    except Exception as error:
        group.agree(error)
        raise
    group.agree(None, signature)
    is_into = call.kind == "allreduce" and len(arguments) == 3
    group.call("_allreduce_into" if is_into else call.kind, *arguments)
    return result


def allreduce_small(group: ActorGroup, call: Call, value: Any) -> Any:
    """What `run` would give for one small torch tensor, in a third of the time, or else None.

    It makes the same calls of the group, so other ranks may be in `run`.
    """
    plain = call.kind == "allreduce" and plain_tensor(value)
    if not plain or value.nbytes > _SMALL or value.requires_grad or value.__dict__:
        return None
    group.agree(None, _single_tensor_signature(plain[0][0][1], value.shape))
    result = value.new_empty(value.shape)
    group.call("_allreduce_into", result, value, call.op)
    return result


@functools.lru_cache(maxsize=256)
def _single_tensor_signature(dtype: str, shape: Shape) -> tuple[str, ...]:
    return "allreduce", _entry("value", "torch", dtype, shape)


def _entry(name: str, framework: str, dtype: object, shape: Shape) -> str:
    return f"{name} as {framework} {dtype} {list(shape)}"


def _prepare(
    group: ActorGroup, call: Call, given: Input
) -> tuple[list[str], list[Any], FlatValue | None]:
    """What must be equal on all ranks, the arguments for the group, and where the result lands."""
    kind, size, names = call.kind, group.size, given.names(call.kind)
    first_names: dict[int, str] = {}
    signature: list[str] = [kind]
    for name, buffer in names:
        _, dtype, shape, _ = spec = given.specs[buffer]
        first = first_names.setdefault(buffer, name)
        tied = "" if first == name else f", tied to {first}"
        signature.append(_entry(name, library(spec), dtype, shape) + tied)

    def ordered(flat: FlatValue) -> list[Any]:
        tensors = flat.tensors()
        return [tensors[buffer] for buffer in first_names]

    def new(change: Callable[[Shape], Shape]) -> FlatValue:
        return given.allocate(given.reshaped(kind, change))

    result = None
    if kind == "allreduce" and given.can_view():
        result = given.allocate(given.specs)
        return signature, [ordered(result), ordered(given.view()), call.op], result
    if kind == "allreduce":
        result = given.copy()
        return signature, [ordered(result), call.op], result
    if kind == "reduce":
        result = given.copy() if group.rank == call.root else None
        return signature, [ordered(result or given.view()), call.root, call.op], result
    inputs = ordered(given.view())
    if kind in ("allgather", "gather"):
        if call.root in (None, group.rank):
            result = new(lambda shape: (size * shape[0], *shape[1:]) if shape else (size,))
        outputs = result and _parts(ordered(result), size)
        return signature, [outputs, inputs, *([call.root] if kind == "gather" else [])], result
    _check_rows(given, kind, size)
    if kind == "reducescatter":
        result = new(lambda shape: (shape[0] // size, *shape[1:]))
        return signature, [ordered(result), _parts(inputs, size), call.op], result
    result = new(lambda shape: shape)
    return signature, [_parts(ordered(result), size), _parts(inputs, size)], result


def _from_root(
    group: ActorGroup, call: Call, given: Input | Exception | None, keep: bool
) -> FlatValue | None:
    """The other ranks learn the structure from the root, and only then allocate their results."""
    assert call.root is not None
    failure = given if isinstance(given, Exception) else None
    source, result, layout = None, None, b""
    if isinstance(given, Input):
        try:
            specs = given.specs
            if call.kind == "scatter":
                _check_rows(given, call.kind, group.size)
                specs = given.reshaped(call.kind, lambda s: (s[0] // group.size, *s[1:]))
            source, layout = given.view(), pickle.dumps((specs, given.skeleton))
        except Exception as error:
            failure = error
    group.agree(failure, [call.kind])
    layout = group.share(call.root, layout)
    try:
        if call.kind == "scatter" or source is None:
            specs, skeleton = pickle.loads(layout)
            result = FlatValue.allocate(specs, skeleton, [call.device] * len(specs))
    except Exception as error:
        failure = error
    group.agree(failure)
    if call.kind == "scatter":
        assert result is not None
        parts = source and _parts(source.tensors(), group.size)
        group.call("scatter", result.tensors(), parts, call.root)
    elif result is not None:
        group.call("broadcast", result.raw(), call.root)
    else:
        assert source is not None and isinstance(given, Input)
        group.call("broadcast", source.raw(), call.root)
        # Last, so that the others need not wait for it.
        if keep:
            result = given.copy() if call.device is None else source.moved(call.device)
    return result


def _check_rows(given: Input, kind: Kind, size: int) -> None:
    for name, buffer in given.names(kind):
        shape = given.specs[buffer][2]
        if not shape or shape[0] % size:
            raise MismatchError(
                f"{kind}: {name} has shape {list(shape)}, whose rows do not split {size} ways"
            )


def _parts(tensors: list[Any], size: int) -> list[list[Any]]:
    """For each rank, its rows of every tensor."""
    pairs = [(tensor, tensor.shape[0] // size) for tensor in tensors]
    return [[t[rank * rows : (rank + 1) * rows] for t, rows in pairs] for rank in range(size)]
