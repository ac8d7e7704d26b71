"""Tells the controller what a batch's fields are, as `extract_field_schema` would.

The controller keeps the shape of every sample of a jagged field, and sends it with every lookup.
Here those are found without unbinding the tensor, and arrive so that equal ones are one object,
which is then pickled and copied once a lookup and not once a sample.
"""

import functools
from collections import UserDict
from typing import Any, Self

import numpy as np
import torch
from transfer_queue.metadata import extract_field_schema

from tensorway._compat.torch import ragged_dim


def describe(data: Any, indexes: list[int]) -> dict[str, Any]:
    jagged = {name: _of_jagged(field, indexes) for name, field in data.items() if _is_jagged(field)}
    schema = jagged | extract_field_schema(data.exclude(*jagged) if jagged else data)
    return {name: schema[name] for name in data.keys()}  # noqa: SIM118 - iterating gives rows


def _is_jagged(field: Any) -> bool:
    return isinstance(field, torch.Tensor) and field.layout is torch.jagged


def _of_jagged(field: Any, indexes: list[int]) -> "_Jagged":
    lengths = field.offsets().diff() if field.lengths() is None else field.lengths()
    dim, shape = ragged_dim(field), field.shape
    sizes = tuple(shape[1:dim]), lengths.cpu().numpy(), tuple(shape[dim + 1 :])
    return _Jagged(field.dtype, indexes, *sizes)


class _Jagged(UserDict[str, Any]):
    """A jagged field's entry, which is filled in as the controller unpickles it.

    It is no `dict`, because TransferQueue's decoder would make a copy of each list within one.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__()
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _entry, self._parts

    def copy(self) -> Self:
        return self


def _entry(
    dtype: torch.dtype,
    indexes: list[int],
    before: tuple[int, ...],
    lengths: np.ndarray,
    after: tuple[int, ...],
) -> UserDict[str, Any]:
    shapes = [_shape(before, length, after) for length in lengths.tolist()]
    return UserDict(
        dtype=dtype,
        shape=shapes[0],
        is_nested=True,
        is_non_tensor=False,
        per_sample_shapes=dict(zip(indexes, shapes, strict=True)),
    )


@functools.lru_cache(maxsize=1 << 16)
def _shape(before: tuple[int, ...], length: int, after: tuple[int, ...]) -> list[int]:
    """A list, which is what the default backend's shapes have become by then."""
    return [*before, length, *after]
