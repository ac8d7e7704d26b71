"""Lands the tensors that a get has found in one dense or jagged batch, with no further copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorway._errors import MismatchError
from tensorway._store import memory
from tensorway._store.forms import Dense
from tensorway._store.reading import Found, Plan, separately
from tensorway._values.dense import Memory, framework, packed_strides


def _refuse(kind: str, found: Found, *culprits: int) -> MismatchError:
    described = ", and ".join(map(found.describe, dict.fromkeys(culprits)))
    return MismatchError(f"cannot make a {kind} batch: {described}")


def _common_form(kind: str, found: Found) -> tuple[Dense, bool]:
    """A form with the dtype that all the values have, and whether it has their `dims` too."""
    if not found.forms:
        raise MismatchError(f"a {kind} batch needs at least one key")
    first = found.forms[0]
    if isinstance(first, Dense) and all(form[:2] == first[:2] for form in found.forms):
        return first, all(form[:5] == first[:5] for form in found.forms)
    each = found.each_form()
    for index, form in enumerate(each):
        if not isinstance(form, Dense):
            raise _refuse(kind, found, index)
    raise _refuse(kind, found, 0, [form[:2] == each[0][:2] for form in each].index(False))


def _by_copying(batch: Callable[[Found, Any], Plan], found: Found, whole: Found, out: Any) -> Plan:
    """Expanded tensors are stored as their bases, so these land apart and are then copied."""
    planned, rows = batch(whole, out), separately(found)

    def finish() -> Any:
        result = planned.finish()
        owner = framework("numpy" if isinstance(result, np.ndarray) else "torch")
        targets = result if isinstance(result, np.ndarray) else result.unbind()
        for to, row in zip(targets, rows.finish(), strict=True):
            owner.copy(to, row)
        return result

    return Plan(rows.memory, finish, [(part, "out") for part in planned.memory])


def dense(found: Found, out: Any = None) -> Plan:
    if whole := found.expanded():
        return _by_copying(dense, found, whole, out)
    form, alike = _common_form("dense", found)
    if not alike or (found.lens != found.lens[0]).any():
        shapes = found.shapes()
        raise _refuse("dense", found, 0, [shape == shapes[0] for shape in shapes].index(False))
    shape = (len(found.lens), *form.shape(int(found.lens[0])))
    if out is None:
        batch, place = memory.result(form, shape)
        return Plan([place], lambda: batch)
    return Plan([memory.target(form, shape, out, "out")], lambda: out)


def jagged(found: Found, out: Any = None) -> Plan:
    """`out` is a jagged tensor with these very lengths, or a dense one with at least these rows."""
    if whole := found.expanded():
        return _by_copying(jagged, found, whole, out)
    form, alike = _common_form("jagged", found)
    if form.framework != "torch":
        raise MismatchError(
            f"a jagged batch takes torch tensors, and {found.keys[0]!r} is an array"
        )
    if alike and form.has_rows:
        dim, lengths, shape = 0, found.lens // form.row_size, [0, *form.dims]
    else:
        dim, lengths, shape = _raggedness(found)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    shape[dim] = int(offsets[-1])
    if out is None:
        values, place = memory.result(form, tuple(shape))
    else:
        values = _values_of(out, dim, offsets)
        place = memory.target(form, tuple(shape), values, "out")
    parts = [place] if dim == 0 else _columns(place, form.itemsize, shape, dim, offsets)
    if getattr(out, "is_nested", False):
        return Plan(parts, lambda: out)
    return Plan(parts, lambda: _nest(values, offsets, dim, lengths))


def _raggedness(found: Found) -> tuple[int, npt.NDArray[np.int64], list[int]]:
    """The one dimension in which the values differ, their lengths in it, and the first's shape."""
    shapes = found.shapes()
    for index, shape in enumerate(shapes):
        if not shape or len(shape) != len(shapes[0]):
            raise _refuse("jagged", found, 0, index)
    table = np.array(shapes, np.int64)
    differs = table != table[0]
    dims = np.flatnonzero(differs.any(axis=0)).tolist() or [0]
    if len(dims) > 1:
        raise _refuse("jagged", found, 0, *(int(differs[:, dim].argmax()) for dim in dims[:2]))
    return dims[0], table[:, dims[0]], list(shapes[0])


def _values_of(out: Any, dim: int, offsets: npt.NDArray[np.int64]) -> Any:
    import torch

    if not isinstance(out, torch.Tensor) or (out.is_nested and out.layout is not torch.jagged):
        raise MismatchError("out must be a jagged or a dense torch tensor")
    if out.is_nested:
        nested: Any = out
        same = nested.lengths() is None and np.array_equal(nested.offsets().cpu().numpy(), offsets)
        if not same or nested._ragged_idx != dim + 1:
            raise MismatchError("out has other lengths than the values")
        return nested._values
    if out.ndim <= dim or out.shape[dim] < offsets[-1]:
        raise MismatchError(f"out is {list(out.shape)}, but dimension {dim} needs {offsets[-1]}")
    return out.narrow(dim, 0, int(offsets[-1]))


def _columns(
    whole: Memory, itemsize: int, shape: list[int], dim: int, offsets: npt.NDArray[np.int64]
) -> list[Memory]:
    """Each value's part of `whole`, which is cut along an inner dimension."""
    if len(whole) == 2:
        strides = list(packed_strides(shape, range(len(shape), 0, -1), itemsize))
    else:
        strides = [stride for _, stride in whole[2]]
    parts: list[Memory] = []
    for start, length in zip(offsets[:-1].tolist(), np.diff(offsets).tolist(), strict=True):
        counts = [*shape[:dim], length, *shape[dim + 1 :]]
        dims = list(zip(counts, strides, strict=True))
        parts.append((whole[0] + start * strides[dim], itemsize, dims))
    return parts


def _nest(
    values: Any, offsets: npt.NDArray[np.int64], dim: int, lengths: npt.NDArray[np.int64]
) -> Any:
    import torch

    # The public `nested_tensor_from_jagged` takes four times as long, and logs a warning about
    # tracing. This is how torch's own operators make their results.
    from torch.nested._internal import nested_tensor

    internals: Any = nested_tensor
    bounds = {"min_seqlen": int(lengths.min()), "max_seqlen": int(lengths.max())}
    return internals.NestedTensor(
        values,
        torch.from_numpy(offsets).to(values.device),
        _ragged_idx=dim + 1,
        _metadata_cache={name: internals._store_val_in_tensor(n) for name, n in bounds.items()},
    )
