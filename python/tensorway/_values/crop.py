"""The elements of a tensor that slices and integers pick out."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

Window: TypeAlias = tuple[int, list[tuple[int, int, int, int]]]
"""Where its first element lands, in bytes from the first of the result. Then, for each of the
tensor's dimensions: its start, count and step there, and its stride in the result."""


@dataclasses.dataclass(frozen=True)
class Crop:
    """A strided selection. Crops are cached, since a model has many tensors of few shapes."""

    axes: tuple[range, ...]
    """The indices along each of the tensor's dimensions."""
    kept: tuple[int, ...]
    """The dimensions that no integer has dropped."""

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...]) -> "Crop":
        return Crop(tuple(map(range, shape)), tuple(range(len(shape))))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.axes[dim]) for dim in self.kept)

    def box(self, offset: Sequence[int], shape: Sequence[int]) -> "Crop":
        return _box(self, tuple(offset), tuple(shape))

    def within(self, offset: Sequence[int], shape: Sequence[int]) -> "Crop | None":
        """The same elements, counted from a box's start. ``None`` unless all are in the box."""
        if not all(self.axes):
            return Crop(tuple(range(len(axis)) for axis in self.axes), self.kept)
        axes = []
        for axis, at, count in zip(self.axes, offset, shape, strict=True):
            if axis[0] < at or axis[-1] >= at + count:
                return None
            axes.append(range(axis.start - at, axis.stop - at, axis.step))
        return Crop(tuple(axes), self.kept)

    def windows(self, strides: Sequence[int]) -> list[Window]:
        """What the core is to read, so as to fill a result that has these strides in bytes."""
        kept = dict(zip(self.kept, strides, strict=True))
        dims = [
            (axis.start, len(axis), axis.step if len(axis) > 1 else 1, kept.get(dim, 0))
            for dim, axis in enumerate(self.axes)
        ]
        return [(0, dims)]

    def __getitem__(self, key: Any) -> "Crop":
        """Raises `LookupError`, whose message is to follow the part's name."""
        items = list(key) if isinstance(key, tuple) else [key]
        dots = [at for at, item in enumerate(items) if item is ...]
        missing = len(self.kept) - len(items) + len(dots)
        if missing < 0 or len(dots) > 1:
            raise LookupError(f"has too many indices for a shape of {list(self.shape)}")
        at = dots[0] if dots else len(items)
        items[at : at + 1] = [slice(None)] * missing
        axes, kept = list(self.axes), []
        for dim, item in zip(self.kept, items, strict=True):
            try:
                if isinstance(item, slice) and (item.step is None or item.step > 0):
                    axes[dim] = axes[dim][item]
                    kept.append(dim)
                elif isinstance(item, bool):
                    raise TypeError
                else:
                    index = axes[dim][operator.index(item)]
                    axes[dim] = range(index, index + 1)
            except IndexError:
                raise LookupError(f"is out of range for a shape of {list(self.shape)}") from None
            except TypeError:
                raise LookupError(
                    "indexes a tensor, which takes only integers, a list of them, ... and slices "
                    "that go forwards"
                ) from None
        return Crop(tuple(axes), tuple(kept))


@functools.lru_cache(maxsize=1024)
def _box(crop: Crop, offset: tuple[int, ...], shape: tuple[int, ...]) -> Crop:
    return crop[tuple(slice(at, at + count) for at, count in zip(offset, shape, strict=True))]
