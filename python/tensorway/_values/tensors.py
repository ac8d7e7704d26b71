"""Dense torch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tensorway import _native
from tensorway._compat.torch import IS_ZERO_TENSOR, is_zero_tensor
from tensorway._compat.torch.memory import data_ptr_guard
from tensorway._compat.torch.tensors import from_capsule
from tensorway._devices import memory as devices
from tensorway._devices import placement
from tensorway._values import expansion, lending
from tensorway._values.dense import (
    PLAIN_TYPES,
    Address,
    Description,
    Memory,
    Spec,
    Strided,
    check_fit,
    in_order,
    packed_strides,
    row_major,
)

if TYPE_CHECKING:
    from tensorway._native import Block
    from tensorway._values.pack import Buffers


_HAS_NAMES = hasattr(torch.Tensor, "names")  # Newer releases have no named tensors.


_DLPACK_TYPES = {
    dtype: (code, 8 * getattr(torch, dtype).itemsize)
    for code, dtypes in {
        0: ("int8", "int16", "int32", "int64"),
        1: ("uint8",),
        2: ("float16", "float32", "float64"),
        4: ("bfloat16",),
        5: ("complex64", "complex128"),
        6: ("bool",),
    }.items()
    for dtype in dtypes
}
"""The ``DLDataTypeCode`` and the bits of each dtype that every supported torch can import."""


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: Sequence[int], strides: tuple[int, ...]) -> Description:
    shape, size = tuple(shape), dtype.itemsize
    reach = 0 if 0 in shape else expansion.reach(shape, strides) * size
    framework = "torch", str(dtype).removeprefix("torch.")
    if not reach or _is_contiguous(shape, strides):
        spec = (*framework, shape, strides)
        return Description(spec, spec, (reach,), size, reach, None)
    spec = (*framework, shape, packed_strides(shape, strides, 1))
    extent = in_order(0, size, shape, [size * stride for stride in strides], spec[3])[1:]
    base = expansion.of_strided(shape, strides, size)
    return Description(spec, (*spec, strides), extent, size, reach, base)


def _describe(tensor: torch.Tensor) -> Description:
    return _layout(tensor.dtype, tensor.shape, tensor.stride())


def _describe_plain(tensor: torch.Tensor) -> Description | None:
    return None if (found := _describe(tensor)).base else found


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    packed = row_major(shape, 1)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's own storage holds its elements."""
    return (
        not tensor.is_meta
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _has_lazy_values(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)


def _checked(tensor: torch.Tensor) -> Description:
    """FSDP and others free a storage and keep its tensors, whose bytes are then not there."""
    layout, room = _describe(tensor), tensor.untyped_storage().nbytes()
    if layout.reach and tensor.storage_offset() * layout.itemsize + layout.reach > room:
        raise ValueError("has a storage that has been freed or shrunk")
    return layout


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor that has lazy values."""
    return torch.empty_like(tensor, requires_grad=False).copy_(tensor.detach())


def _identity(tensor: torch.Tensor, layout: Description) -> int:
    """The address by which identical views are found. Every empty tensor lies at 0."""
    return tensor.data_ptr() if layout.reach else id(tensor.untyped_storage())


def add(tensor: torch.Tensor, buffers: "Buffers") -> int:
    if buffers.compacts and (base := _describe(tensor).base) and not is_zero_tensor(tensor):
        _checked(tensor)
        distinct = tensor.detach().as_strided(base.shape, base.strides)
        return buffers.add_base(tensor, distinct, base.expansion, add)
    held = _resolved(tensor) if _has_lazy_values(tensor) else tensor
    layout, storage = _checked(held), held.untyped_storage()
    if not held.is_cpu:
        return _add_on_device(tensor, held, layout, buffers)
    address, view = _identity(held, layout), layout.view
    if (index := buffers.find(tensor, address, view)) is not None:
        return index
    keep: object = storage
    if buffers.lend and held is tensor and (keep := lending.lend(tensor, storage)) is None:
        keep = held = devices.as_bits(tensor.detach()).clone().view(tensor.dtype)
        layout = _describe(held)
    return buffers.add(tensor, address, view, layout.spec, layout.memory(held.data_ptr()), keep)


def _add_on_device(
    tensor: torch.Tensor, held: torch.Tensor, layout: Description, buffers: "Buffers"
) -> int:
    """The core takes a device's bytes only in a row, so a tensor with gaps is packed there."""
    place = held.device if placement.keeps_index.get() else held.device.type
    spec: Spec = (f"torch:{place}", *layout.spec[1:])
    address, view = _identity(held, layout), (held.device, spec, held.stride())
    if (index := buffers.find(tensor, address, view)) is not None:
        return index
    original, steps = held, zip(held.shape, held.stride(), spec[3], strict=True)
    if (
        (buffers.snapshot and held is tensor and not buffers.dtype)
        or any(count > 1 and step != packed for count, step, packed in steps)
        or not devices.has_plain_format(held)
        or (buffers.lend and data_ptr_guard(held.untyped_storage()) is None)
    ):
        held = devices.copy(devices.allocate(held.device, held.dtype, *spec[2:]), held.detach())
    memory = devices.device_buffer(held, held.nbytes), held.nbytes
    # A temporary must keep its address, by which later tensors are compared with it.
    keep: object = None if original is tensor else original
    if buffers.lend and held is tensor:
        keep = lending.watch(tensor, tensor.untyped_storage(), None)
    index = buffers.add(tensor, address, view, spec, memory, keep)
    if buffers.dtype:
        buffers.on_devices[index] = held
    return index


def snapshot(tensor: torch.Tensor, spec: Spec) -> Memory:
    """Copies a tensor within its device, to the dtype and layout of `spec`."""
    made = devices.copy(devices.allocate(tensor.device, dtype(spec), *spec[2:]), tensor.detach())
    return devices.device_buffer(made, made.nbytes), made.nbytes


def add_all(items: list[Any], buffers: "Buffers") -> list[int] | None:
    """The buffer of each item, if all are distinct tensors that a spec describes in full.

    If not, it may have added the first few, under the numbers that pickling will give them.
    """
    if len(set(map(id, items))) < len(items):
        return None
    indices = buffers.table.add_leading(items)
    if all(map(_is_plain, rest := items[len(indices) :])):
        return indices + [add(tensor, buffers) for tensor in rest]
    return None


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and not value.is_meta
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.requires_grad or value.__dict__)
        and not (_HAS_NAMES and any(value.names))  # type: ignore[attr-defined,unused-ignore]
    )


@functools.lru_cache(maxsize=4096)
def _builder_on_host(spec: Spec) -> Callable[["Block"], torch.Tensor]:
    _, name, shape, strides = spec
    if 0 in shape:
        return lambda _: torch.empty_strided(shape, strides, dtype=dtype(spec), device="cpu")
    if (code := _DLPACK_TYPES.get(name)) is not None:
        return _native.DlpackBuilder(from_capsule, code, shape, strides).build
    return lambda block: torch.frombuffer(block, dtype=dtype(spec)).as_strided_(shape, strides)


def builder(spec: Spec) -> Callable[["Block"], torch.Tensor]:
    if placement.stays_on_host(spec[0]):
        return _builder_on_host(spec)
    return functools.partial(build, spec)


def build(spec: Spec, block: "Block") -> torch.Tensor:
    tensor = _builder_on_host(spec)(block)
    return tensor if (moved := on_device(spec)) is None else devices.copy(moved, tensor)


def on_device(spec: Spec) -> torch.Tensor | None:
    if placement.stays_on_host(spec[0]):
        return None
    device = devices.destination(spec[0])
    return None if device.type == "cpu" else devices.allocate(device, dtype(spec), *spec[2:])


def alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def is_expanded(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and _describe(tensor).base is not None


def expand(base: torch.Tensor, how: expansion.Expansion) -> torch.Tensor:
    steps = zip(base.shape, how.shape, base.stride(), strict=True)
    strides = how.strides
    if strides is None:
        strides = tuple(step if has == count else 0 for has, count, step in steps)
    return base.as_strided(how.shape, strides).detach()


def mark_written(tensors: list[torch.Tensor]) -> None:
    """Autograd must notice if a get overwrites something that it saved."""
    torch.autograd.graph.increment_version(tensors)


def _writable_address(out: Any, spec: Spec) -> Address:
    if not isinstance(out, torch.Tensor):
        raise ValueError("is a numpy array, but the value has a torch tensor")
    if (
        not is_dense(out)
        or _has_lazy_values(out)
        or not (out.is_cpu or devices.has_plain_format(out))
    ):
        raise ValueError("is not a plain dense tensor")
    check_fit(tuple(out.shape), out.dtype, spec, dtype(spec))
    layout = _checked(out)
    mark_written([out])
    return out.data_ptr() if out.is_cpu else devices.device_buffer(out, layout.reach)


def target(out: Any, spec: Spec) -> Memory:
    address = _writable_address(out, spec)
    strides, size = out.stride(), out.itemsize
    if strides == spec[3]:
        return address, out.nbytes
    return in_order(address, size, out.shape, [size * step for step in strides], spec[3])


def window(out: Any, spec: Spec) -> Strided:
    address, size = _writable_address(out, spec), out.itemsize
    dims = zip(out.shape, out.stride(), strict=True)
    return address, size, [(count, size * step) for count, step in dims]


def dtype(spec: Spec) -> torch.dtype:
    found: torch.dtype = getattr(torch, spec[1])
    return found


def in_elements(spec: Spec) -> tuple[int, Sequence[int]]:
    return dtype(spec).itemsize, spec[3]


def placeholder(spec: Spec) -> torch.Tensor:
    one = torch.frombuffer(bytearray(dtype(spec).itemsize), dtype=dtype(spec))
    return one.as_strided(spec[2], (0,) * len(spec[2]))


def cast(spec: Spec, to: str) -> Spec:
    return spec[0], to, spec[2], spec[3]


def respec(spec: Spec, shape: tuple[int, ...], cast: str | None) -> Spec:
    return spec[0], cast or spec[1], shape, row_major(shape, 1)


def operand(tensor: torch.Tensor, writable: bool) -> tuple[Memory, str, torch.UntypedStorage]:
    if not (tensor.is_cpu or writable):
        return *device_operand(tensor), tensor.untyped_storage()
    if not (is_dense(tensor) and (tensor.is_cpu or devices.has_plain_format(tensor))):
        raise ValueError("is not a plain dense tensor")
    if _has_lazy_values(tensor):
        if writable:
            raise ValueError("is a lazy conjugate, negation or zero, which cannot be written")
        tensor = _resolved(tensor)
    layout, storage = _checked(tensor), tensor.untyped_storage()
    start = tensor.data_ptr() if tensor.is_cpu else devices.device_buffer(tensor, layout.reach)
    if len(layout.extent) == 1:
        return (start, layout.reach), layout.spec[1], storage
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    dims = [(count, step * layout.itemsize) for count, step in steps]
    return (start, layout.itemsize, dims), layout.spec[1], storage


def device_operand(tensor: torch.Tensor) -> tuple[Memory, str]:
    """Like `operand`, for reading a tensor on a device. The memory keeps itself alive."""
    if not is_dense(tensor):
        raise ValueError("is not a plain dense tensor")
    _checked(tensor)
    if _has_lazy_values(tensor) or not (
        tensor.is_contiguous() and devices.has_plain_format(tensor)
    ):
        rows = devices.allocate(
            tensor.device, tensor.dtype, tensor.shape, row_major(tensor.shape, 1)
        )
        tensor = devices.copy(rows, tensor.detach())
    memory = devices.device_buffer(tensor, tensor.nbytes), tensor.nbytes
    return memory, str(tensor.dtype).removeprefix("torch.")


def copy(to: torch.Tensor, source: torch.Tensor) -> None:
    devices.copy(to, source)


# A plain tensor is on the host and `is_dense`, and has no lazy values, attributes or names.
PLAIN_TYPES[torch.Tensor] = _native.TensorType(
    is_torch=True,
    attributes=[
        ("is_cpu", True),
        ("layout", torch.strided),
        ("is_quantized", False),
        ("is_nested", False),
        ("__dict__", {}),
    ],
    flags=["is_conj", "is_neg", IS_ZERO_TENSOR, *["has_names"] * _HAS_NAMES],
    describe=_describe_plain,
    lend=lending.lend,
)
