"""A tensor after any chain of slices, reshapes, transposes and lists of indices.

The core reads windows, which have one start, count and step in each of a tensor's dimensions.
To find the windows of a view, the whole result is traced back through the steps, last first. It
starts as one piece, and a step splits a piece wherever that is no longer evenly spaced.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorway._values import collector
from tensorway._values.crop import Crop, Window
from tensorway._values.steps import Call, Indices

Shape: TypeAlias = tuple[int, ...]
Runs: TypeAlias = tuple[range, ...]
"""A list of indices, as ranges that go forwards and are not empty."""


class _Axis(NamedTuple):
    """`length` elements, `step` apart along dimension `dim`, which land `stride` bytes apart."""

    length: int
    dim: int
    step: int
    stride: int


class _Piece(NamedTuple):
    """Evenly spaced elements. Several of its axes may lie along one dimension."""

    at: int
    """Where the first lands, in bytes from the first element of the result."""
    first: tuple[int, ...]
    axes: tuple[_Axis, ...]

    def with_one_axis_along(self, dim: int) -> Iterator["_Piece"]:
        """Keeps the longest axis along `dim`, and gives a piece for each index of the others."""
        shorter = sorted(axis for axis in self.axes if axis.dim == dim)[:-1]
        axes = tuple(axis for axis in self.axes if axis not in shorter)
        for indices in itertools.product(*(range(axis.length) for axis in shorter)):
            pairs = list(zip(indices, shorter, strict=True))
            first = self.first[dim] + sum(index * axis.step for index, axis in pairs)
            at = self.at + sum(index * axis.stride for index, axis in pairs)
            yield _Piece(at, _with(self.first, dim, first), axes)


def _with(items: tuple[int, ...], at: int, item: int) -> tuple[int, ...]:
    return (*items[:at], item, *items[at + 1 :])


@dataclasses.dataclass(frozen=True)
class _Slice:
    crop: Crop

    def trace_back(self, piece: _Piece) -> Iterator[_Piece]:
        ranges, kept = self.crop.axes, self.crop.kept
        indices = dict(zip(kept, piece.first, strict=True))
        first = tuple(each[indices.get(dim, 0)] for dim, each in enumerate(ranges))
        axes = (
            axis._replace(dim=kept[axis.dim], step=axis.step * ranges[kept[axis.dim]].step)
            for axis in piece.axes
        )
        yield _Piece(piece.at, first, tuple(axes))

    def apply(self, tensor: Any) -> Any:
        key = (
            slice(each.start, each.stop, each.step) if dim in self.crop.kept else each.start
            for dim, each in enumerate(self.crop.axes)
        )
        return tensor[(*key, ...)]


@dataclasses.dataclass(frozen=True)
class _Permute:
    order: tuple[int, ...]

    def trace_back(self, piece: _Piece) -> Iterator[_Piece]:
        first = tuple(index for _, index in sorted(zip(self.order, piece.first, strict=True)))
        axes = tuple(axis._replace(dim=self.order[axis.dim]) for axis in piece.axes)
        yield _Piece(piece.at, first, axes)

    def apply(self, tensor: Any) -> Any:
        return (tensor.transpose if isinstance(tensor, np.ndarray) else tensor.permute)(self.order)


@dataclasses.dataclass(frozen=True)
class _Take:
    dim: int
    runs: Runs

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.runs))]

    def trace_back(self, piece: _Piece) -> Iterator[_Piece]:
        dim = self.dim
        for at, first, axes in piece.with_one_axis_along(dim):
            others = tuple(axis for axis in axes if axis.dim != dim)
            along = next((axis for axis in axes if axis.dim == dim), _Axis(1, dim, 1, 0))
            done = 0
            while done < along.length:
                index = first[dim] + done * along.step
                number = bisect.bisect_right(self._starts, index) - 1
                run = self.runs[number][index - self._starts[number] :: along.step]
                run = run[: along.length - done]
                axis = (_Axis(len(run), dim, run.step, along.stride),) * (len(run) > 1)
                yield _Piece(at + done * along.stride, _with(first, dim, run[0]), others + axis)
                done += len(run)

    def apply(self, tensor: Any) -> Any:
        return tensor[(*[slice(None)] * self.dim, list(itertools.chain(*self.runs)))]


@dataclasses.dataclass(frozen=True)
class _Reshape:
    before: Shape
    after: Shape

    def trace_back(self, piece: _Piece) -> Iterator[_Piece]:
        """Makes one long dimension of them all, and then splits off each from the last."""
        units = [math.prod(self.after[dim + 1 :]) for dim in range(len(self.after))]
        first = sum(index * unit for index, unit in zip(piece.first, units, strict=True))
        axes = (axis._replace(dim=0, step=axis.step * units[axis.dim]) for axis in piece.axes)
        flat = (first, *[0] * len(self.before))[: len(self.before)]
        pieces = [_Piece(piece.at, flat, _joined(axes))]
        for dim in range(len(self.before) - 1, 0, -1):
            pieces = [part for each in pieces for part in _split_off(each, dim, self.before[dim])]
        return iter(pieces)

    def apply(self, tensor: Any) -> Any:
        return tensor.reshape(self.after)


def _joined(axes: Iterable[_Axis]) -> tuple[_Axis, ...]:
    """Makes one of any two axes that continue each other, both in the tensor and in the result."""
    joined: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.dim, axis.step)):
        length, dim, step, stride = joined[-1] if joined else _Axis(0, -1, 0, 0)
        if (axis.dim, axis.step, axis.stride) == (dim, length * step, length * stride):
            joined[-1] = _Axis(length * axis.length, dim, step, stride)
        else:
            joined.append(axis)
    return tuple(joined)


def _split_off(piece: _Piece, dim: int, size: int) -> Iterator[_Piece]:
    """Divides dimension 0 into rows of `size`. The index within a row becomes dimension `dim`."""
    waiting = [piece]
    while waiting:
        at, first, axes = waiting.pop()
        axes = tuple(axis for axis in axes if axis.length > 1)
        row, column = divmod(first[0], size)
        across = [axis for axis in axes if axis.dim == 0 and axis.step % size]
        last = column + sum((axis.length - 1) * axis.step for axis in across)
        if last < size:
            axes = tuple(
                axis._replace(dim=dim)
                if axis in across
                else axis._replace(step=axis.step // size if axis.dim == 0 else axis.step)
                for axis in axes
            )
            yield _Piece(at, _with(_with(first, 0, row), dim, column), axes)
            continue
        # The piece runs over the end of a row. Cut its widest axis, and try each part again.
        length, _, step, stride = widest = max(across, key=lambda axis: axis.step)
        others = tuple(axis for axis in axes if axis != widest)
        period = size // math.gcd(step, size)
        if length > period:  # After each period it is in the same column again.
            taken = length // period * period
            rows = _Axis(length // period, 0, step * period, stride * period)
            head: tuple[_Axis, ...] = (rows, _Axis(period, 0, step, stride))
        else:
            taken = max(length - -(-(last + 1 - size) // step), 1)
            head = (_Axis(taken, 0, step, stride),)
        waiting.append(_Piece(at, first, others + head))
        if taken < length:
            rest = (*others, _Axis(length - taken, 0, step, stride))
            waiting.append(
                _Piece(at + taken * stride, _with(first, 0, first[0] + taken * step), rest)
            )


_Step: TypeAlias = _Slice | _Permute | _Take | _Reshape


@dataclasses.dataclass(frozen=True)
class View:
    """What no `Crop` can say. Its methods raise `LookupError`, as a crop's do."""

    steps: tuple[_Step, ...]
    shape: Shape

    @staticmethod
    def of(selection: "Selection") -> "View":
        return (
            selection
            if isinstance(selection, View)
            else View((_Slice(selection),), selection.shape)
        )

    def _then(self, step: _Step, shape: Iterable[int]) -> "View":
        return View((*self.steps, step), tuple(shape))

    def __getitem__(self, key: Any) -> "View":
        crop = Crop.whole(self.shape)[key]
        return self._then(_Slice(crop), crop.shape)

    def box(self, offset: Sequence[int], shape: Sequence[int]) -> "View":
        crop = Crop.whole(self.shape).box(offset, shape)
        return self._then(_Slice(crop), crop.shape)

    def take(self, dim: int, runs: Runs) -> "View":
        return self._then(_Take(dim, runs), _with(self.shape, dim, sum(map(len, runs))))

    def permute(self, order: Sequence[int]) -> "View":
        dims = tuple(_dim(dim, self.shape) for dim in order)
        if sorted(dims) != list(range(len(self.shape))):
            raise LookupError(f"does not name each dimension of {list(self.shape)} once")
        return self._then(_Permute(dims), (self.shape[dim] for dim in dims))

    def reshape(self, shape: Shape) -> "View":
        count, known = math.prod(self.shape), math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = _with(shape, shape.index(-1), count // known)
        if math.prod(shape) != count or min(shape, default=0) < 0:
            raise LookupError(f"does not fit the {count} elements of {list(self.shape)}")
        return self._then(_Reshape(self.shape, shape), shape)

    def within(self, held: Sequence[Runs], whole: Shape) -> "View | None":
        """The same elements in a shard that holds these indices. ``None`` unless it has all."""
        steps = [_Take(dim, _inverse(runs, whole[dim])) for dim, runs in enumerate(held)]
        view = View((*steps, *self.steps), self.shape)
        pieces = view._pieces([4**dim for dim in range(len(self.shape))])
        return view if all(min(piece.first, default=0) >= 0 for piece in pieces) else None

    def _pieces(self, strides: Sequence[int]) -> list[_Piece]:
        if 0 in self.shape:
            return []
        dims = enumerate(zip(self.shape, strides, strict=True))
        axes = tuple(_Axis(length, dim, 1, stride) for dim, (length, stride) in dims if length > 1)
        pieces = [_Piece(0, (0,) * len(self.shape), axes)]
        for step in reversed(self.steps):
            pieces = [before for piece in pieces for before in step.trace_back(piece)]
        return pieces

    def windows(self, strides: Sequence[int]) -> list[Window]:
        """As for `Crop`."""
        key = self, tuple(strides)
        count = sum(len(step.runs) for step in self.steps if isinstance(step, _Take))
        if count <= _MAX_CACHED_WINDOWS and (cached := _cache.get(key)) is not None:
            return cached
        with collector.paused_for(count):
            windows = _windows(*key)
        if max(count, len(windows)) <= _MAX_CACHED_WINDOWS:
            if len(_cache) >= _MAX_CACHED_VIEWS:
                _cache.clear()
            _cache[key] = windows
        return windows

    def apply(self, tensor: Any) -> Any:
        """This view of a tensor that is in this process."""
        return functools.reduce(lambda made, step: step.apply(made), self.steps, tensor)


Selection: TypeAlias = Crop | View


_cache: dict[tuple[View, tuple[int, ...]], list[Window]] = {}
"""Every layer of a model has the same views. A window takes about 600 bytes, so large ones go."""
_MAX_CACHED_VIEWS = 64
_MAX_CACHED_WINDOWS = 4096


def _windows(view: View, strides: tuple[int, ...]) -> list[Window]:
    match view.steps:
        case _Slice(crop), _Take() as take if 0 not in view.shape:
            return _windows_of_list(crop, take, strides)
    windows = []
    for piece in view._pieces(strides):
        pieces = [piece._replace(axes=_joined(piece.axes))]
        for dim in range(len(piece.first)):
            pieces = [part for each in pieces for part in each.with_one_axis_along(dim)]
        for at, first, axes in pieces:
            along = {dim: (length, step, stride) for length, dim, step, stride in axes}
            dims = [(start, *along.get(dim, (1, 1, 0))) for dim, start in enumerate(first)]
            windows.append((at, dims))
    return windows


def _windows_of_list(crop: Crop, take: _Take, strides: tuple[int, ...]) -> list[Window]:
    """One for each run. A batch's rows may be many, and tracing each back takes far longer."""
    ((_, dims),) = crop.windows(strides)
    dim = crop.kept[take.dim]
    before, (first, _, step, stride), after = dims[:dim], dims[dim], dims[dim + 1 :]
    windows, at = [], 0
    for run in take.runs:
        along = first + run.start * step, len(run), run.step * step, stride
        windows.append((at, [*before, along, *after]))
        at += along[1] * stride
    return windows


def _inverse(runs: Runs, size: int) -> Runs:
    """For each index below `size`, its place in the ascending `runs`, or a negative number."""
    inverse, end, count = [], 0, 0
    for run in runs:
        inverse += [range(end - run.start, 0), range(count, count + len(run))]
        end, count = run.stop, count + len(run)
    return tuple(filter(None, [*inverse, range(end - size, 0)]))


def _dim(dim: int, shape: Shape) -> int:
    if not -len(shape) <= dim < len(shape):
        raise LookupError(f"names a dimension that a shape of {list(shape)} does not have")
    return dim % len(shape)


def _runs(indices: Indices, size: int, shape: Shape) -> Runs:
    if indices.mask_length not in (None, size):
        raise LookupError(f"is a mask of {indices.mask_length}, for a shape of {list(shape)}")
    if not (items := indices.items):
        return ()
    if min(items) < -size or max(items) >= size:
        index = next(index for index in items if not -size <= index < size)
        raise LookupError(f"has {index}, which is out of range for a shape of {list(shape)}")
    runs, step = [], 1
    first = last = items[0] % size
    for index in items[1:]:
        index %= size
        if index > last and (first == last or index - last == step):
            step = index - last
        else:
            runs.append(range(first, last + 1, step))
            first, step = index, 1
        last = index
    return (*runs, range(first, last + 1, step))


def select(selection: Selection, step: Any, is_numpy: bool = False) -> Selection:
    """What one step of a ref's path makes of a tensor. It stays a `Crop` for as long as it can."""
    if isinstance(step, Call):
        return _call(selection, step)
    items = step if isinstance(step, tuple) else (step,)
    lists = [at for at, item in enumerate(items) if isinstance(item, Indices)]
    if not lists:
        return selection[step]
    if len(lists) > 1:
        raise LookupError("has more than one list of indices")
    (at,) = lists
    view = View.of(selection[(*items[:at], slice(None), *items[at + 1 :])])
    if any(item is ... for item in items[:at]):
        dim = len(view.shape) - 1 - sum(isinstance(item, slice) for item in items[at:])
    else:
        dim = sum(isinstance(item, slice) for item in items[:at])
    view = view.take(dim, _runs(items[at], view.shape[dim], selection.shape))
    picks = [at for at, item in enumerate(items) if not (isinstance(item, slice) or item is ...)]
    if is_numpy and picks[-1] - picks[0] >= len(picks):
        # numpy puts the list's dimension first if a slice or ... parts the list from an integer.
        return view.permute([dim, *(other for other in range(len(view.shape)) if other != dim)])
    return view


def _call(selection: Selection, call: Call) -> Selection:
    shape = selection.shape
    match call.method, call.arguments:
        case "reshape", sizes:
            return selection if sizes == shape else View.of(selection).reshape(sizes)
        case "permute", order:
            return View.of(selection).permute(order)
        case "transpose", (a, b):
            a, b = _dim(a, shape), _dim(b, shape)
            return View.of(selection).permute(_with(_with(tuple(range(len(shape))), a, b), b, a))
        case "narrow", (dim, start, length):
            size = shape[dim := _dim(dim, shape)]
            start += size * (start < 0)
            if not 0 <= start <= start + length <= size:
                raise LookupError(f"is out of range for a shape of {list(shape)}")
            return selection[(*[slice(None)] * dim, slice(start, start + length))]
    raise LookupError("is not something that a ref can do")
