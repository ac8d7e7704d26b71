"""numpy arrays."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorway import _native
from tensorway._values import expansion
from tensorway._values.dense import (
    PLAIN_TYPES,
    Description,
    Memory,
    Spec,
    Strided,
    check_fit,
    in_order,
    leaf,
    packed_strides,
    row_major,
)
from tensorway._values.guards import Lent

if TYPE_CHECKING:
    from tensorway._native import Block
    from tensorway._values.pack import Buffers

Array: TypeAlias = npt.NDArray[Any]


def reduce(array: Array, buffers: "Buffers") -> Any:
    """How to pickle `array` with its bytes left out, or ``NotImplemented`` for the usual way."""
    kind = type(array)
    if array.dtype.hasobject:
        return NotImplemented
    if kind is np.ndarray or kind is np.memmap:
        return leaf, (add(array, buffers),)
    if kind.__reduce__ is np.ndarray.__reduce__ and kind.__reduce_ex__ is np.ndarray.__reduce_ex__:
        return _as_subclass, (buffers.stand_in(array, array.view(np.ndarray), add), kind)
    return NotImplemented


def _as_subclass(array: Array, kind: type[Array]) -> Array:
    return array.view(kind)


def _describe(array: Array) -> Description:
    kind, shape, strides, size = array.dtype, array.shape, array.strides, array.itemsize
    packed = strides
    extent: tuple[Any, ...] = (array.nbytes,)
    if not array.flags.c_contiguous:
        packed = packed_strides(shape, strides, size)
        extent = in_order(0, size, shape, strides, packed)[1:]
    spec, base = ("numpy", shortest(kind), shape, packed), _base(array) if 0 in strides else None
    return Description(spec, (kind, shape, strides), extent, size, 0, base)


def _describe_plain(array: Array) -> Description | None:
    return None if array.dtype.hasobject or (found := _describe(array)).base else found


def add(array: Array, buffers: "Buffers") -> int:
    address, found = array.ctypes.data, _describe(array)
    if found.base and buffers.compacts:
        distinct = array[tuple(map(slice, found.base.shape))]
        return buffers.add_base(array, distinct, found.base.expansion, add)
    if (index := buffers.find(array, address, found.view)) is not None:
        return index
    keep = _lend(array, array) if buffers.lend else array
    return buffers.add(array, address, found.view, found.spec, found.memory(address), keep)


def _base(array: Array) -> expansion.Base | None:
    """The base of a broadcast array. Overlapping windows are sent in full, as numpy does."""
    return expansion.of_broadcast(array.shape, array.strides, array.itemsize)


def is_expanded(array: Array) -> bool:
    return _base(array) is not None


def expand(base: Array, how: expansion.Expansion) -> Array:
    """It is read-only, as numpy would let a write to one element change the others."""
    return base if base.shape == how.shape else np.broadcast_to(base, how.shape)


def shortest(kind: np.dtype[Any]) -> str | np.dtype[Any]:
    """A dtype as text, if that says it all. One that was unpickled no longer counts as built in."""
    origin = kind.isbuiltin
    is_number = origin == 0 and kind.kind in "biufc" and not (kind.metadata or kind.names)
    return kind.str if origin == 1 or is_number else kind


def _lend(array: Array, owner: Array) -> Lent:
    """An array that has a weak reference refuses to be resized, even without its own check."""
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return Lent(weakref.ref(owner), array=array)


def build(spec: Spec, block: "Block") -> Array:
    return np.ndarray(spec[2], spec[1], block, 0, spec[3])  # type: ignore[arg-type]


def builder(spec: Spec) -> Callable[["Block"], Array]:
    new: Callable[..., Array] = np.ndarray
    return functools.partial(new, spec[2], np.dtype(spec[1]), strides=spec[3])


def on_device(spec: Spec) -> None:
    return None


def alias(tensor: Array) -> Array:
    return tensor.view()


def _check_target(out: Any, spec: Spec) -> None:
    if not isinstance(out, np.ndarray):
        raise ValueError("is a torch tensor, but the value has a numpy array")
    check_fit(out.shape, out.dtype, spec, dtype(spec))
    if not out.flags.writeable:
        raise ValueError("is read-only")


def target(out: Any, spec: Spec) -> Memory:
    _check_target(out, spec)
    if out.strides == spec[3]:
        return out.ctypes.data, out.nbytes
    return in_order(out.ctypes.data, out.itemsize, out.shape, out.strides, spec[3])


def window(out: Any, spec: Spec) -> Strided:
    _check_target(out, spec)
    return out.ctypes.data, out.itemsize, list(zip(out.shape, out.strides, strict=True))


def dtype(spec: Spec) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(spec[1])
    return found


def in_elements(spec: Spec) -> tuple[int, Sequence[int]]:
    size = dtype(spec).itemsize
    return size, [max(stride, 0) // max(size, 1) for stride in spec[3]]


def placeholder(spec: Spec) -> Array:
    return np.ndarray(spec[2], spec[1], np.zeros(1, spec[1]), 0, (0,) * len(spec[2]))


def _float(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        raise ValueError("is a numpy array, which cannot be bfloat16")
    return np.dtype(name)


def cast(spec: Spec, to: str) -> Spec:
    kind = _float(to)
    return "numpy", kind.str, spec[2], tuple(n * kind.itemsize for n in in_elements(spec)[1])


def respec(spec: Spec, shape: tuple[int, ...], cast: str | None) -> Spec:
    kind = spec[1] if cast is None else _float(cast).str
    return "numpy", kind, shape, row_major(shape, np.dtype(kind).itemsize)


def operand(array: Array, writable: bool) -> tuple[Memory, str, Array]:
    if array.dtype.hasobject:
        raise ValueError("holds Python objects")
    if writable and not array.flags.writeable:
        raise ValueError("is read-only")
    memory: Memory = (array.ctypes.data, array.nbytes)
    if not array.flags.c_contiguous:
        memory = (memory[0], array.itemsize, list(zip(array.shape, array.strides, strict=True)))
    return memory, _name(array.dtype), array


_name = functools.lru_cache(maxsize=256)(str)


def copy(to: Array, source: Array) -> None:
    np.copyto(to, source)


PLAIN_TYPES[np.ndarray] = _native.TensorType(False, (), (), _describe_plain, _lend)
