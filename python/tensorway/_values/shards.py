"""Tensors that are part of a larger one: DTensors, and `Shard` for those who have none."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np

from tensorway._compat.torch import dtensor_types, local_tensor
from tensorway._errors import MismatchError
from tensorway._values import arrays
from tensorway._values.crop import Crop
from tensorway._values.dense import leaf, tensor_types
from tensorway._values.view import Runs, Selection, View

if TYPE_CHECKING:
    from tensorway._values.pack import Buffers

Position: TypeAlias = tuple[tuple[int | Runs, ...], tuple[int, ...]]
"""A shard's offset, and the shape of the whole.

Where a strided shard's indices in a dimension have gaps, they stand in place of the offset.
"""


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """A tensor or an array that is the box at ``offset`` of a tensor of ``global_shape``.

    Put it to have :func:`merge` join it with the others, or give it as ``out`` to get that box::

        ref = tw.put({"w": tw.Shard(rows, (rank * 128, 0), (1024, 768))})
        tw.get(merged, out={"w": tw.Shard(columns, (0, 384), (1024, 768))})
    """

    __module__ = "tensorway"

    tensor: Any
    offset: Sequence[int]
    global_shape: Sequence[int]

    def __post_init__(self) -> None:
        kind: Any = type(self.tensor)
        if not issubclass(kind, tensor_types()) or is_shard_type(kind):
            raise TypeError(f"a Shard holds a tensor or an array, not {kind.__name__}")
        shape = tuple(self.tensor.shape)
        offset, whole = (tuple(map(operator.index, n)) for n in (self.offset, self.global_shape))
        if not len(shape) == len(offset) == len(whole) or not all(
            at >= 0 and size >= 0 and (at + count <= size or 0 in shape)
            for at, count, size in zip(offset, shape, whole, strict=True)
        ):
            raise MismatchError(
                f"a shard of {list(shape)} at {list(offset)} does not lie within {list(whole)}"
            )
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "global_shape", whole)


def leaf_types() -> tuple[type, ...]:
    return (*tensor_types(), Shard)


@functools.cache
def is_shard_type(kind: Any) -> bool:
    return issubclass(kind, (Shard, *dtensor_types()))


def split(value: Any) -> tuple[Any, Position | None]:
    """The local tensor of any tensor or shard, and where it lies. Raises `ValueError`."""
    kind: Any = type(value)
    if not is_shard_type(kind):
        return value, None
    if isinstance(value, Shard):
        return value.tensor, (tuple(value.offset), tuple(value.global_shape))
    local, mesh, whole = local_tensor(value), value.device_mesh, tuple(value.shape)
    local = local.wait() if hasattr(local, "wait") else local  # The result of a collective.
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        if not whole:
            raise ValueError("is a scalar on a mesh that this rank is not part of")
        return local.new_empty((0,) * len(whole)), ((0,) * len(whole), whole)
    offset, shape = _locate(whole, value.placements, tuple(mesh.shape), tuple(coordinate))
    if 0 in shape and local.numel() == 0:
        local = local.reshape(shape)
    if shape != local.shape:
        raise ValueError(
            f"has a local shape of {list(local.shape)}, where its placements say {list(shape)}; "
            "describe it with tensorway.Shard"
        )
    return local, (offset, whole)


@functools.lru_cache(maxsize=4096)
def _locate(
    whole: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> tuple[tuple[int | Runs, ...], tuple[int, ...]]:
    """The offset and shape of a rank's shard. Each placement divides what those before it left."""
    held = [[range(size)] for size in whole]
    for placement, ranks, rank in zip(placements, mesh, coordinate, strict=True):
        if placement.is_partial():
            raise ValueError("is a partial sum; redistribute it first")
        if not placement.is_replicate():
            indices, splits = held[placement.dim], int(getattr(placement, "split_factor", 1))
            groups = (_chunk(indices, splits, group) for group in range(splits))
            held[placement.dim] = [run for group in groups for run in _chunk(group, ranks, rank)]
    shape = tuple(sum(map(len, runs)) for runs in held)
    if 0 in shape:
        return tuple(runs[0].start if runs else 0 for runs in held), shape
    joined = map(_without_seams, held)
    return tuple(runs if len(runs) > 1 else runs[0].start for runs in joined), shape


def _without_seams(runs: list[range]) -> Runs:
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return tuple(joined)


def as_box(position: Position) -> tuple[int, ...] | None:
    """The offset of a shard that is one box."""
    offset: Any = position[0]
    return None if tuple in map(type, offset) else offset


def _held(position: Position, local: Sequence[int]) -> list[Runs]:
    """The indices that a shard of the shape `local` has in each dimension."""
    pairs = zip(position[0], local, strict=True)
    return [at if isinstance(at, tuple) else (range(at, at + count),) for at, count in pairs]


def boxes(
    position: Position, local: Sequence[int], strides: Sequence[int]
) -> Iterator[tuple[list[int], list[int], int]]:
    """The offset and shape of each box of a shard, and the element at which its buffer has it."""
    dims = [
        list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False))
        for runs in _held(position, local)
    ]
    for box in itertools.product(*dims):
        start = sum(at * stride for (_, at), stride in zip(box, strides, strict=True))
        yield [run.start for run, _ in box], [len(run) for run, _ in box], start


def part_of(whole: Selection, position: Position, local: tuple[int, ...]) -> Selection:
    """The elements of `whole` that a shard of the shape `local` stands for."""
    if (offset := as_box(position)) is not None:
        return whole.box([0] * len(local) if 0 in local else offset, local)
    view = View.of(whole)
    for dim, runs in enumerate(_held(position, local)):
        view = view.take(dim, runs)
    return view


def within(
    wanted: Selection | None, position: Position, local: tuple[int, ...]
) -> Selection | None:
    """Where a shard's buffer has the elements `wanted` of the whole. ``None`` for all of it.

    Raises:
        ValueError: It does not have them all.
    """
    found: Selection | None = None
    if isinstance(wanted, Crop) and (offset := as_box(position)) is not None:
        found = wanted.within(offset, local)
    elif wanted == part_of(Crop.whole(position[1]), position, local):
        return None
    elif wanted is not None:
        found = View.of(wanted).within(_held(position, local), position[1])
    if found is None:
        raise ValueError(unmerged(local, position))
    return None if found == Crop.whole(local) else found


def _chunk(runs: list[range], chunks: int, which: int) -> list[range]:
    """One of the chunks that ``torch.chunk`` makes of these indices."""
    size, taken = -(-sum(map(len, runs)) // chunks), []
    start = which * size
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            taken.append(part)
        start -= len(run)
    return taken


def reduce(value: Any, buffers: "Buffers") -> Any:
    """Pickles a shard as its local tensor, and notes where that lies."""
    local, position = split(value)
    assert position is not None
    # Empty tensors all look alike, but the tensors that they are shards of are not tied.
    role = position if 0 not in local.shape else (position, id(value))
    index = buffers.add_as(role, value, local, _add)
    if local.shape != position[1]:
        buffers.shards[index] = position
    if not isinstance(value, Shard) and (replica := _replica(value)) is not None:
        buffers.replicas[index] = replica
    return leaf, (index,)


def _replica(dtensor: Any) -> int | None:
    """Which of the ranks that hold the same box this one is, unless it is the only one."""
    number, mesh = None, dtensor.device_mesh
    for dim, placement in enumerate(dtensor.placements):
        if placement.is_replicate() and (coordinate := mesh.get_coordinate()):
            number = (number or 0) * mesh.size(dim) + coordinate[dim]
    return number


def unmerged(local: Sequence[int], position: Position) -> str:
    """Why a shard of the shape `local` cannot be read whole. It is to follow the tensor's name."""
    held = _held(position, local)
    box = ", ".join(" and ".join(f"{run.start}:{run.stop}" for run in runs) for runs in held)
    return (
        f"needs elements outside the one shard that the value has, [{box}] of {list(position[1])} "
        "(join the refs of all ranks with tensorway.merge, or ask for that shard by a slice, or "
        "with a Shard or DTensor as out)"
    )


def _add(local: Any, buffers: "Buffers") -> int:
    """Through an alias, since the local tensor may also stand in the value by itself."""
    if isinstance(local, np.ndarray):
        if not local.dtype.hasobject:
            return arrays.add(local.view(np.ndarray), buffers)
    else:
        from tensorway._values import tensors

        if tensors.is_dense(local):
            return tensors.add(local.detach(), buffers)
    raise ValueError("has a local tensor that is not a dense one of plain numbers")
