"""A TensorDict's fields as a store's columns, and back as the default backend returns them."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from tensorway._errors import MismatchError
from tensorway._store import batches, reading, writing
from tensorway._store.reading import ColumnInfo, Plan
from tensorway._store.schemas import Dense


def columns(data: Any, count: int, parser: Callable[[Any], Any] | None) -> dict[str, Any]:
    """For each field, a tensor or a list whose `count` rows are its values."""
    if tuple(data.batch_size[:1]) != (count,):
        size = list(data.batch_size)
        raise MismatchError(f"there are {count} samples, but the data's batch size is {size}")
    fields = {name: _rows(field, count) for name, field in data.items()}
    return fields if parser is None else _parse(fields, count, parser)


def _rows(field: Any, count: int) -> Any:
    if isinstance(field, torch.Tensor):
        return field
    if isinstance(field, NonTensorData):
        # A TensorDict wraps a whole array of strings or objects in one of these.
        inner = field.data
        has_rows = isinstance(inner, list) or (isinstance(inner, np.ndarray) and inner.ndim > 0)
        return list(inner) if has_rows and len(inner) == count else [inner] * count
    if isinstance(field, NonTensorStack):
        return field.tolist()
    return list(field.unbind(0) if isinstance(field, TensorDictBase) else field)


def _parse(fields: dict[str, Any], count: int, parser: Callable[[Any], Any]) -> dict[str, Any]:
    """Runs a `data_parser`, which may write to what it is given."""

    def own(field: Any) -> Any:
        if not isinstance(field, torch.Tensor):
            return field
        return list(field.clone().unbind()) if field.is_nested else field.clone()

    parsed = parser({name: own(field) for name, field in fields.items()})
    if not isinstance(parsed, dict):
        raise TypeError(f"data_parser must return a dict, and gave a {type(parsed).__name__}")
    if parsed.keys() != fields.keys():
        raise MismatchError(f"data_parser was given {sorted(fields)}, but gave {sorted(parsed)}")
    rows = {name: _rows(field, count) for name, field in parsed.items()}
    return {
        name: writing.Rows(field, writing.ragged_dim_of_rows(fields[name]))
        if isinstance(field, list)
        else field
        for name, field in rows.items()
    }


def plan(info: ColumnInfo) -> Plan:
    """Scalars land in a dense tensor, and other tensors in a jagged one if they make one."""
    if all(isinstance(schema, Dense) and schema.framework == "torch" for schema in info.schemas):
        scalars = all(isinstance(f, Dense) and not (f.has_rows or f.dims) for f in info.schemas)
        with contextlib.suppress(MismatchError):
            return batches.dense(info) if scalars else batches.jagged(info)
    rows = reading.separately(info)
    return Plan(rows.memory, lambda: _join(rows.finish()))


def _join(rows: list[Any]) -> Any:
    if all(isinstance(row, torch.Tensor) for row in rows):
        if all(row.ndim == 0 for row in rows):
            return torch.stack(rows)
        for layout in torch.jagged, torch.strided:
            with contextlib.suppress(RuntimeError, TypeError):
                return torch.nested.as_nested_tensor(rows, layout=layout)
    if all(isinstance(row, TensorDictBase) for row in rows):
        return LazyStackedTensorDict.maybe_dense_stack(rows)
    return NonTensorStack(*rows)
