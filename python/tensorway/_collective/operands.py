"""Reads the arguments of a group's calls, when the binding cannot do that by itself."""

import functools
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorway._collective import readonly
from tensorway._compat.torch import impl_address, is_zero_tensor
from tensorway._errors import ConfigError, MismatchError, UnsendableError
from tensorway._runtime.settings import seconds
from tensorway._values.dense import Memory, framework, tensor_types

__all__ = [
    "describe",
    "op_name",
    "plain_tensor",
    "rank_number",
    "seconds",
    "split",
    "tag_number",
    "tie_key",
]

Operand: TypeAlias = tuple[Memory, str, int]
"""Where the elements are in row-major order, their type's name, and their size."""

_OPS = ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")
_OTHER_NAMES = {"prod": "product", "mean": "avg", "average": "avg"}
_LOWEST_TAG = -(2**63) + 2


class ReservedTag(int):
    """One of the two lowest tags, which only Tensorway itself may use."""


class _PendingWrite:
    """Lives as long as a call that writes to a storage on a device."""


_pending_writes: weakref.WeakValueDictionary[int, _PendingWrite] = weakref.WeakValueDictionary()
_writers: weakref.WeakKeyDictionary[object, _PendingWrite] = weakref.WeakKeyDictionary()


def op_name(op: Any) -> str:
    """Also takes the ``ReduceOp`` of torch or of Ray."""
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", "")
    name = _OTHER_NAMES.get(name.lower(), name.lower())
    if name not in _OPS:
        raise ConfigError(f"op is {op!r}, but must be one of {', '.join(_OPS)}")
    return name


def rank_number(role: str, rank: Any) -> int:
    if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < 2**32:
        raise ConfigError(f"{role} is {rank!r}, but must be a whole number, zero or more")
    return operator.index(rank)


def tag_number(tag: Any) -> int:
    if not (isinstance(tag, ReservedTag) or _LOWEST_TAG <= operator.index(tag) < 2**63):
        raise ConfigError(f"tag is {tag!r}, but must be from -2**63 + 2 to 2**63 - 1")
    return operator.index(tag)


def describe(
    value: object, name: str, writable: bool, parts: int | None
) -> tuple[list[Operand], object]:
    """Each tensor of `value`, and what keeps them alive. A list must have `parts` equal entries."""
    if found := plain_tensor(value):
        return found
    operands: list[Operand] = []
    keep: dict[Hashable, Any] = {}
    if parts is None or not isinstance(value, list | tuple):
        _add(value, name, writable, operands, keep)
        return operands, keep
    _check_count(value, name, parts)
    signatures = []
    for rank, part in enumerate(value):
        start = len(operands)
        _add(part, f"{name}[{rank}]", writable, operands, keep)
        signatures.append(
            [(_count(memory, size), dtype) for memory, dtype, size in operands[start:]]
        )
        if signatures[rank] != signatures[0]:
            first, other = (", ".join(f"{n} x {t}" for n, t in signatures[at]) for at in (0, rank))
            raise MismatchError(f"{name}[0] has {first}, but {name}[{rank}] has {other}")
    return operands, keep


def plain_tensor(value: Any) -> tuple[list[Operand], object] | None:
    """A short cut for a contiguous torch tensor of real numbers, in a third of the time."""
    torch = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None):
        return None
    info = _real_dtypes().get(value.dtype)
    if not (info and value.is_cpu and value.layout is info[2] and not value.is_nested):
        return None
    if not value.is_contiguous() or value.is_neg() or is_zero_tensor(value):
        return None
    storage, nbytes = value.untyped_storage(), value.nbytes
    if value.storage_offset() * info[1] + nbytes > storage.nbytes():
        return None
    return [((value.data_ptr(), nbytes), info[0], info[1])], storage


@functools.cache
def _real_dtypes() -> dict[object, tuple[str, int, object]]:
    import torch

    names = ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64")
    dtypes = {getattr(torch, name): name for name in names}
    return {dtype: (name, dtype.itemsize, torch.strided) for dtype, name in dtypes.items()}


def _check_count(entries: Sequence[object], name: str, ranks: int) -> None:
    if len(entries) != ranks:
        raise MismatchError(f"{name} has {len(entries)} entries, but the group has {ranks} ranks")


def _count(memory: Memory, size: int) -> int:
    if len(memory) == 2:
        return memory[1] // max(size, 1)
    return math.prod(count for count, _ in memory[2])


def tie_key(tensor: Any) -> Hashable:
    """Equal for the torch tensors that a group takes for one: the same elements in one order."""
    runs: list[tuple[int, int]] = []
    for count, step in zip(tensor.shape, tensor.stride(), strict=True):
        if count > 1 and runs and runs[-1][1] == count * step:
            runs[-1] = runs[-1][0] * count, step
        elif count > 1:
            runs.append((count, step))
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(runs)


def _add(
    value: Any, name: str, writable: bool, operands: list[Operand], keep: dict[Hashable, Any]
) -> None:
    if isinstance(value, list | tuple):
        for index, entry in enumerate(value):
            _add(entry, f"{name}[{index}]", writable, operands, keep)
        return
    if found := plain_tensor(value):
        keep[len(operands)] = found[1]
        operands += found[0]
        return
    if not isinstance(value, tensor_types()):
        kind = type(value).__name__
        raise UnsendableError(f"{name} must be a tensor, an array or a list of them, not {kind}")
    try:
        memory, dtype, held = _operand(value, writable)
    except ValueError as error:
        raise UnsendableError(f"{name} {error}") from None
    if not (writable or isinstance(memory[0], int)):
        # A device packs an input that has gaps, and tied ones must stay tied.
        lazy = value.is_conj(), value.is_neg()  # type: ignore[attr-defined]
        memory = keep.setdefault((tie_key(value), lazy), memory)
    keep[len(operands)] = held
    operands.append((memory, dtype, value.itemsize))  # type: ignore[attr-defined]


def _operand(value: Any, writable: bool) -> tuple[Memory, str, object]:
    if isinstance(value, np.ndarray):
        if writable and not value.flags.writeable:
            readonly.check_writable(value)
        return framework("numpy").operand(value, False)
    tensors = framework("torch")
    if value.is_cpu or value.layout is not sys.modules["torch"].strided:
        return tensors.operand(value, writable)
    key = impl_address(value.untyped_storage())
    if writable:
        memory, dtype, storage = tensors.operand(value, True)
        if not isinstance(memory[0], int):
            # The core holds the event for exactly as long as it may write to the memory.
            _writers[memory[0].origin()[0].event] = _pending_writes.setdefault(key, _PendingWrite())
        return memory, dtype, storage
    if key not in _pending_writes:
        return tensors.operand(value, False)
    # Packing it now would miss what an unfinished call has yet to write. So it is read in place
    # when its own call starts, as an output is.
    if value.is_conj() or value.is_neg():
        raise ValueError(
            "is a lazy conjugate or negation of an unfinished call's output; wait first"
        )
    return tensors.operand(value, True)


def split(value: Any, name: str, splits: Sequence[int] | None, ranks: int) -> Sequence[object]:
    """The part of an alltoall's argument for each rank."""
    if not isinstance(value, tensor_types()):
        if not isinstance(value, list | tuple) or splits is not None:
            raise UnsendableError(f"{name} must be a tensor, or a list without splits")
        _check_count(value, name, ranks)
        return value
    tensor: Any = value
    rows = tensor.shape[0] if tensor.ndim else None
    if splits is None:
        if rows is None or rows % ranks:
            shape = list(tensor.shape)
            raise MismatchError(f"{name} has shape {shape}, whose rows do not split {ranks} ways")
        splits = [rows // ranks] * ranks
    sizes = [operator.index(size) for size in splits]
    if len(sizes) != ranks or sum(sizes) != rows or min(sizes) < 0:
        raise MismatchError(
            f"the splits of {name} are {sizes}, but must share {rows} rows between {ranks} ranks"
        )
    ends = itertools.accumulate(sizes)
    return [tensor[end - size : end] for size, end in zip(sizes, ends, strict=True)]
