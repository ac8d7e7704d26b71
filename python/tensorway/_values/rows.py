"""Rows of a TensorDict. This module imports neither tensordict nor torch."""

import itertools
import sys
from collections.abc import Container, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from tensorway._values.places import Place, children
from tensorway._values.steps import Indices

_Offsets: TypeAlias = dict[int, tuple[Any, Any]]
"""By the id of a jagged entry's offsets or lengths: that tensor, and the offsets of its rows."""


def is_index(key: object) -> bool:
    return isinstance(key, Integral | slice | range | Indices)


def batch_size(value: object) -> tuple[int, ...] | None:
    """``None`` unless it is a TensorDict or a tensorclass."""
    library = sys.modules.get("tensordict")
    if library is None or not library.is_tensor_collection(value):
        return None
    return tuple(value.batch_size)  # type: ignore[attr-defined]


def other_entries(
    batch: Any, dense: Container[Place], above: Place = ()
) -> Iterator[tuple[Place, Any]]:
    """The entries at any depth that are not at the `dense` places, and have no entries."""
    for key, entry in children(batch):
        if (place := (*above, key)) in dense:
            continue
        if batch_size(entry) is not None and children(entry):
            yield from other_entries(entry, dense, place)
        else:
            yield place, entry


def finish(batch: Any, rows: Sequence[Any], dense: dict[Place, int]) -> Any:
    """Takes `rows` of a batch whose tensors at the `dense` places have only those rows already."""
    if batch_size(batch) is None:
        return _of_entry(batch, rows, {})
    entries: dict[Place, Any] = {place: batch.get(place) for place in dense}
    offsets: _Offsets = {}
    for place, entry in other_entries(batch, dense):
        if batch_size(entry) is None:
            entries[place] = _of_entry(entry, rows, offsets)
    result = (batch.exclude(*entries) if entries else batch).copy()  # A copy is not locked.
    for key in rows:
        result = result[_as_index(key)]
    if not entries:
        return result
    if any(entry.device != result.device for entry in entries.values()):
        result.clear_device_()  # Otherwise it would move the tensors away from ``device=``.
    # Setting the entries one by one would put them after the rest.
    return _in_order_of(batch, result, entries, ())


def _in_order_of(batch: Any, result: Any, entries: dict[Place, Any], above: Place) -> Any:
    rest = dict(children(result))
    for key, entry in list(children(batch)):
        place = (*above, key)
        if key in rest:
            result.del_(key)
            if children(entry):
                _in_order_of(entry, rest[key], entries, place)
        result.set(key, entries[place] if place in entries else rest[key])
    return result


def _as_index(key: Any) -> Any:
    if isinstance(key, Indices):
        torch = sys.modules["torch"]
        return torch.tensor(key.items, dtype=torch.int64)
    return key


def _of_entry(tensor: Any, rows: Sequence[Any], offsets: _Offsets) -> Any:
    """torch can index neither a nested tensor nor every sparse one by a slice or a list."""
    torch = sys.modules["torch"]
    for key in rows:
        if isinstance(key, Integral):
            tensor = tensor[key]
            continue
        indices = torch.arange(tensor.size(0))[_as_index(key)]
        if not tensor.is_nested:
            tensor = tensor.index_select(0, indices.to(tensor.device))
            continue
        pieces = tensor.unbind()
        picked = [pieces[index] for index in indices.tolist()]
        if tensor.layout is torch.strided:
            tensor = torch.nested.as_nested_tensor(picked, tensor.dtype, layout=tensor.layout)
        else:
            tensor = _jagged_like(tensor, picked, offsets)
    return tensor


def _jagged_like(tensor: Any, rows: list[Any], offsets: _Offsets) -> Any:
    """Joins some rows of `tensor` along its ragged dimension, which their shapes may not show."""
    torch = sys.modules["torch"]
    dim = next(dim for dim, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt))
    lengths = [row.size(dim - 1) for row in rows]
    # torch combines two jagged tensors only if their offsets are one object.
    old = tensor.offsets() if tensor.lengths() is None else tensor.lengths()
    if id(old) not in offsets:
        offsets[id(old)] = old, old.new_tensor([0, *itertools.accumulate(lengths)])
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(rows, dim - 1) if rows else tensor.values().narrow(dim - 1, 0, 0),
        offsets[id(old)][1],
        jagged_dim=dim,
        min_seqlen=min(lengths, default=None),
        max_seqlen=max(lengths, default=None),
    )
