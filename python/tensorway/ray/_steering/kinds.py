"""Each collective on whole values, out of place, as one rank runs it."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensorway._collective.operands import plain_tensor
from tensorway._errors import MismatchError
from tensorway.ray._steering.parcel import Input, Parcel, Shape, library
from tensorway.ray._steering.team import Team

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

# Below this, memory from malloc is warm too.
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
    team: Team, call: Call, given: Input | Exception | None, keep: bool = True
) -> Parcel | None:
    """This rank's result, or None where that is its own input or it does not `keep` one.

    `given` is an exception if the rank has failed to make its value. All ranks then raise that.
    """
    if call.kind in ("broadcast", "scatter"):
        return _from_root(team, call, given, keep)
    if not isinstance(given, Input):
        team.agree(given)
        raise AssertionError("a rank that has no value has a failure")
    try:
        form, arguments, result = _prepare(team, call, given)
    except Exception as error:
        team.agree(error)
        raise
    team.agree(None, form)
    is_into = call.kind == "allreduce" and len(arguments) == 3
    team.call("_allreduce_into" if is_into else call.kind, *arguments)
    return result


def allreduce_small(team: Team, call: Call, value: Any) -> Any:
    """What `run` would give for one small torch tensor, in a third of the time, or else None.

    It makes the same calls of the group, so other ranks may be in `run`.
    """
    plain = call.kind == "allreduce" and plain_tensor(value)
    if not plain or value.nbytes > _SMALL or value.requires_grad or value.__dict__:
        return None
    team.agree(None, _lone_form(plain[0][0][1], value.shape))
    result = value.new_empty(value.shape)
    team.call("_allreduce_into", result, value, call.op)
    return result


@functools.lru_cache(maxsize=256)
def _lone_form(dtype: str, shape: Shape) -> tuple[str, ...]:
    return "allreduce", _entry("value", "torch", dtype, shape)


def _entry(name: str, framework: str, dtype: object, shape: Shape) -> str:
    return f"{name} as {framework} {dtype} {list(shape)}"


def _prepare(team: Team, call: Call, given: Input) -> tuple[list[str], list[Any], Parcel | None]:
    """What must be equal on all ranks, the arguments for the group, and where the result lands."""
    kind, size, names = call.kind, team.size, given.names(call.kind)
    first_names: dict[int, str] = {}
    form: list[str] = [kind]
    for name, buffer in names:
        _, dtype, shape, _ = spec = given.specs[buffer]
        first = first_names.setdefault(buffer, name)
        tied = "" if first == name else f", tied to {first}"
        form.append(_entry(name, library(spec), dtype, shape) + tied)

    def ordered(parcel: Parcel) -> list[Any]:
        tensors = parcel.tensors()
        return [tensors[buffer] for buffer in first_names]

    def new(change: Callable[[Shape], Shape]) -> Parcel:
        return given.allocate(given.reshaped(kind, change))

    result = None
    if kind == "allreduce" and given.can_view():
        result = given.allocate(given.specs)
        return form, [ordered(result), ordered(given.view()), call.op], result
    if kind == "allreduce":
        result = given.copy()
        return form, [ordered(result), call.op], result
    if kind == "reduce":
        result = given.copy() if team.rank == call.root else None
        return form, [ordered(result or given.view()), call.root, call.op], result
    inputs = ordered(given.view())
    if kind in ("allgather", "gather"):
        if call.root in (None, team.rank):
            result = new(lambda shape: (size * shape[0], *shape[1:]) if shape else (size,))
        outputs = result and _parts(ordered(result), size)
        return form, [outputs, inputs, *([call.root] if kind == "gather" else [])], result
    _check_rows(given, kind, size)
    if kind == "reducescatter":
        result = new(lambda shape: (shape[0] // size, *shape[1:]))
        return form, [ordered(result), _parts(inputs, size), call.op], result
    result = new(lambda shape: shape)
    return form, [_parts(ordered(result), size), _parts(inputs, size)], result


def _from_root(
    team: Team, call: Call, given: Input | Exception | None, keep: bool
) -> Parcel | None:
    """The other ranks learn the structure from the root, and only then make room."""
    assert call.root is not None
    failure = given if isinstance(given, Exception) else None
    source, result, layout = None, None, b""
    if isinstance(given, Input):
        try:
            specs = given.specs
            if call.kind == "scatter":
                _check_rows(given, call.kind, team.size)
                specs = given.reshaped(call.kind, lambda s: (s[0] // team.size, *s[1:]))
            source, layout = given.view(), pickle.dumps((specs, given.skeleton))
        except Exception as error:
            failure = error
    team.agree(failure, [call.kind])
    layout = team.share(call.root, layout)
    try:
        if call.kind == "scatter" or source is None:
            specs, skeleton = pickle.loads(layout)
            result = Parcel.allocate(specs, skeleton, [call.device] * len(specs))
    except Exception as error:
        failure = error
    team.agree(failure)
    if call.kind == "scatter":
        assert result is not None
        parts = source and _parts(source.tensors(), team.size)
        team.call("scatter", result.tensors(), parts, call.root)
    elif result is not None:
        team.call("broadcast", result.raw(), call.root)
    else:
        assert source is not None and isinstance(given, Input)
        team.call("broadcast", source.raw(), call.root)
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
