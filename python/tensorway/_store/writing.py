"""Turns values, or a batch of them, into a column for a put."""

import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorway._compat.torch import jagged_values, ragged_dim
from tensorway._errors import MismatchError, UnsendableError
from tensorway._store import memory, schemas
from tensorway._values.dense import Memory, tensor_types
from tensorway._values.pack import pack

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class Column(NamedTuple):
    """One value for each key."""

    description: tuple[list[bytes], bytes, bytes]
    memory: list[Memory]
    """The bytes of all the values, end to end."""
    keep: object


class Rows(list[Any]):
    """The rows of a jagged tensor, with their dimension in which they could differ."""

    def __init__(self, rows: Iterable[Any], ragged_dim: int) -> None:
        super().__init__(rows)
        self.ragged_dim = ragged_dim


def ragged_dim_of_rows(batch: Any) -> int:
    """0 for anything but a jagged tensor."""
    is_jagged = getattr(batch, "is_nested", False) and batch.layout is sys.modules["torch"].jagged
    return ragged_dim(batch) - 1 if is_jagged else 0


def column(keys: Sequence[str], values: Any) -> Column:
    """`values` is a sequence, or a dense or nested tensor whose rows are the values."""
    is_tensor = isinstance(values, tensor_types())
    if is_tensor and values.ndim == 0:
        raise MismatchError("a batch needs a first dimension, with a row for each key")
    count = values.size(0) if getattr(values, "is_nested", False) else len(values)
    if count != len(keys):
        raise MismatchError(f"there are {len(keys)} keys, but {count} values")
    if is_tensor and not isinstance(values, np.ndarray):
        values = values.detach() if values.requires_grad else values
        if values.is_nested:
            return _of_jagged(values) or _of_values(
                keys, Rows(values.unbind(), ragged_dim_of_rows(values))
            )
    return (_of_dense(values) if is_tensor else None) or _of_values(keys, values)


def _of_dense(batch: Any) -> Column | None:
    if (source := memory.source(batch)) is None:
        return None
    schema = schemas.of_dense(*source[:4], tuple(batch.shape[1:]), False)
    lens = np.full(len(batch), memory.size(source.memory) // max(len(batch), 1), np.int64)
    return Column(([schema], b"", lens.tobytes()), [source.memory], source.keep)


def _of_jagged(batch: Any) -> Column | None:
    """``None`` unless the rows lie end to end, and differ only in their first dimension."""
    torch = sys.modules["torch"]
    if batch.layout is not torch.jagged or batch.lengths() is not None or ragged_dim(batch) != 1:
        return None
    offsets = batch.offsets().cpu().numpy().astype(np.int64, copy=False)
    rows = jagged_values(batch)[int(offsets[0]) : int(offsets[-1])]
    if 0 in rows.shape[1:] or (source := memory.source(rows)) is None:
        return None
    schema = schemas.of_dense(*source[:4], (0, *rows.shape[1:]), False)
    lens = np.diff(offsets) * (source.itemsize * rows.shape[1:].numel())
    return Column(([schema], b"", lens.tobytes()), [source.memory], source.keep)


def _of_values(keys: Sequence[str], values: Iterable[Any]) -> Column:
    known: dict[bytes, int] = {}
    schema_of: list[int] = []
    lens: list[int] = []
    parts: list[Memory | bytes] = []
    keep: list[object] = []
    ragged = values.ragged_dim if isinstance(values, Rows) else 0
    for key, value in zip(keys, values, strict=True):
        if type(value) in _ATOMS:
            schema, data = schemas.PICKLE, pickle.dumps(value, 5)
            nbytes = len(data)
            parts.append(data)
        elif source := memory.source(value, compact=True):
            requires_grad = getattr(value, "requires_grad", False)
            schema = schemas.of_dense(*source[:4], value.shape, requires_grad, ragged)
            nbytes = value.nbytes
            parts.append(source.memory)
            keep.append(source.keep)
        else:
            schema, nbytes = _pack(key, value, parts, keep)
        schema_of.append(known.setdefault(schema, len(known)))
        lens.append(nbytes)
    arrays = np.array(schema_of, np.uint32).tobytes(), np.array(lens, np.int64).tobytes()
    return Column((list(known), *arrays), _place_pickles(parts, keep), keep)


def _pack(
    key: str, value: object, parts: list[Memory | bytes], keep: list[object]
) -> tuple[bytes, int]:
    try:
        meta, buffers, owner = pack(value, lend=False, compact=True)
    except UnsendableError as error:
        raise UnsendableError(f"put of {key!r}: {error}") from error.__cause__
    if not buffers:
        parts.append(meta)
        return schemas.META, len(meta)
    lens = list(map(memory.size, buffers))
    parts.extend(buffers)
    keep.append(owner)
    return schemas.encode(schemas.Packed(meta, lens)), sum(lens)


def _place_pickles(parts: list[Memory | bytes], keep: list[object]) -> list[Memory]:
    """Joins the pickles among `parts`, and gives the memory of every part."""
    pickles = [part for part in parts if isinstance(part, bytes)]
    keep.append(joined := b"".join(pickles))
    address = memory.of_bytes(joined)
    if len(pickles) == len(parts):
        return [(address, len(joined))]
    placed: list[Memory] = []
    for part in parts:
        if isinstance(part, bytes):
            placed.append((address, len(part)))
            address += len(part)
        else:
            placed.append(part)
    return placed
