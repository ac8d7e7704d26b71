"""Tensors whose elements share memory. Only that memory travels, and the reader views it again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorway._values.crop import Crop

SMALL = 16 << 10
"""Up to this many bytes a tensor is sent element by element, so that each can be written."""


class Expansion(NamedTuple):
    """How a tensor is made of its base, which is the dense tensor that travels."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements of a base with one dimension. ``None`` if the base is broadcast to `shape`."""

    def crop(self, crop: Crop, base: Sequence[int]) -> tuple[Crop, "Expansion"]:
        """What a crop of the tensor needs of a base of this shape, and how it is made of that."""
        if self.strides is None:
            pairs = zip(crop.axes, base, strict=True)
            axes = (axis if count > 1 else range(min(len(axis), 1)) for axis, count in pairs)
            return Crop(tuple(axes), crop.kept), Expansion(crop.shape)
        if 0 in crop.shape:
            return Crop((range(0),), (0,)), Expansion(crop.shape, (0,) * len(crop.shape))
        first = sum(axis.start * step for axis, step in zip(crop.axes, self.strides, strict=True))
        kept = [(crop.axes[dim], self.strides[dim]) for dim in crop.kept]
        steps = [axis.step * step if len(axis) > 1 else 0 for axis, step in kept]
        unit = math.gcd(*steps) or 1
        needed = range(first, first + reach(crop.shape, steps), unit)
        return Crop((needed,), (0,)), Expansion(crop.shape, tuple(step // unit for step in steps))


class Base(NamedTuple):
    """A view of a tensor's memory that has each of its elements once."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    expansion: Expansion


def of_broadcast(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Base | None:
    """The base of a large tensor that has strides of zero."""
    distinct = tuple(count if step else 1 for count, step in zip(shape, strides, strict=True))
    if distinct == shape or math.prod(shape) * itemsize <= SMALL:
        return None
    return Base(distinct, strides, Expansion(shape))


def of_strided(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Base | None:
    """Like `of_broadcast`, and for overlapping windows too. `strides` are in elements."""
    base, unit = of_broadcast(shape, strides, itemsize), math.gcd(*strides) or 1
    steps = tuple(step // unit for step in strides)
    length = reach(shape, steps)
    if length < math.prod(base.shape if base else shape) and math.prod(shape) * itemsize > SMALL:
        return Base((length,), (unit,), Expansion(shape, steps))
    return base


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last, with those in any gaps."""
    return 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
