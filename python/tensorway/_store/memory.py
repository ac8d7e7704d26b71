"""The only places where the store takes the memory of a tensor, or makes a tensor for a result."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorway import _native
from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._runtime import process
from tensorway._store.schemas import Dense
from tensorway._values.arrays import shortest
from tensorway._values.dense import Memory, Spec, framework, row_major


class Source(NamedTuple):
    """A plain tensor that is to be stored."""

    framework: str
    dtype: Any
    itemsize: int
    device: str
    memory: Memory
    """In row-major order."""
    keep: object


def source(value: Any, compact: bool = False) -> Source | None:
    """``None`` unless a `Dense` form says all that there is to say about `value`.

    With `compact`, that includes that it is expanded.
    """
    if type(value) is np.ndarray:
        name, dtype = "numpy", shortest(value.dtype)
    elif type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and not value.__dict__:
        name, dtype = "torch", None
    else:
        return None
    try:
        if name == "torch" and not value.is_cpu:
            from tensorway._values import tensors

            if compact and _is_expanded(name, value):
                return None
            memory, dtype = tensors.device_operand(value)
            return Source(name, dtype, value.itemsize, value.device.type, memory, None)
        memory, dtype_name, keep = framework(name).operand(value, False)
    except ValueError:
        return None
    if compact and len(memory) == 3 and _is_expanded(name, value):
        return None
    return Source(name, dtype_name if dtype is None else dtype, value.itemsize, "", memory, keep)


def _is_expanded(name: str, value: Any) -> bool:
    """One that requires grad is stored in full, as a batch could not be made of it otherwise."""
    return not getattr(value, "requires_grad", False) and framework(name).is_expanded(value)


def of_bytes(data: bytes) -> int:
    """The address of `data`."""
    return np.frombuffer(data, np.uint8).ctypes.data


def size(memory: Memory) -> int:
    return memory[1] if len(memory) == 2 else memory[1] * math.prod(n for n, _ in memory[2])


def allocate(lens: Sequence[int]) -> list[_native.Block]:
    return process.node().allocate(list(lens))


def allocate_unless_mapped(
    lens: Sequence[int], mapped: Sequence[_native.Block | None]
) -> list[_native.Block]:
    if not mapped:
        return allocate(lens)
    fresh = iter(allocate([n for n, block in zip(lens, mapped, strict=True) if block is None]))
    return [next(fresh) if block is None else block for block in mapped]


@functools.lru_cache(maxsize=4096)
def _spec(schema: Dense, shape: tuple[int, ...]) -> Spec:
    unit = schema.itemsize if schema.framework == "numpy" else 1
    return _framework(schema), schema.dtype, shape, row_major(shape, unit)


def _framework(schema: Dense) -> str:
    return f"{schema.framework}:{schema.device}" if schema.device else schema.framework


def stays_on_host(schema: Dense) -> bool:
    return placement.stays_on_host(_framework(schema))


def build(schema: Dense, shape: tuple[int, ...], block: _native.Block) -> Any:
    """The row-major tensor that lies in `block`."""
    return framework(schema.framework).build(_spec(schema, shape), block)


def result(
    schema: Dense, shape: tuple[int, ...], mapped: _native.Block | None = None
) -> tuple[Any, Memory]:
    """A new tensor to land in, and its memory."""
    if (tensor := framework(schema.framework).on_device(_spec(schema, shape))) is not None:
        return tensor, target(schema, shape, tensor, "the result")
    (block,) = allocate_unless_mapped([schema.itemsize * math.prod(shape)], [mapped])
    return build(schema, shape, block), block.memory


def target(schema: Dense, shape: tuple[int, ...], out: Any, name: str) -> Memory:
    """The memory of the caller's own tensor, in row-major order."""
    try:
        if not isinstance(out, np.ndarray) and not hasattr(out, "untyped_storage"):
            raise ValueError(f"is a {type(out).__name__}, but the value is a tensor")
        return framework(schema.framework).target(out, _spec(schema, shape))
    except ValueError as error:
        raise MismatchError(f"{name} {error}") from None
