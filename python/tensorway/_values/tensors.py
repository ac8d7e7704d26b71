"""Dense torch tensors."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from tensorway._compat.torch import is_zero_tensor
from tensorway._compat.torch.memory import data_ptr_guard
from tensorway._devices import memory as devices
from tensorway._devices import placement
from tensorway._values import expansion, lending
from tensorway._values.dense import (
    Address,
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


class _Layout:
    """What follows from a dtype, a shape and strides. Most tensors share theirs with others."""

    __slots__ = ("base", "dims", "itemsize", "reach", "spec")

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], strides: tuple[int, ...]) -> None:
        shape, size = tuple(shape), dtype.itemsize
        steps = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
        self.itemsize = size
        self.reach = 0 if 0 in shape else (1 + sum(steps)) * size
        """The bytes from the first element to the end of the last."""
        self.dims: list[tuple[int, int]] | None = None
        """How to walk the memory, unless it is contiguous."""
        self.base: expansion.Base | None = None
        if self.reach and not _is_contiguous(shape, strides):
            self.base = expansion.of_strided(shape, strides, size)
            in_bytes = [size * stride for stride in strides]
            strides = packed_strides(shape, strides, 1)
            self.dims = in_order(0, size, shape, in_bytes, strides)[2]
        self.spec: Spec = ("torch", str(dtype).removeprefix("torch."), shape, strides)


_layout = functools.lru_cache(maxsize=4096)(_Layout)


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


def _check_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, layout: _Layout) -> None:
    """FSDP and others free a storage and keep its tensors, whose bytes are then not there."""
    if layout.reach and tensor.storage_offset() * layout.itemsize + layout.reach > storage.nbytes():
        raise ValueError("has a storage that has been freed or shrunk")


def add(tensor: torch.Tensor, buffers: "Buffers") -> int:
    held, layout = tensor, _layout(tensor.dtype, tensor.shape, tensor.stride())
    if layout.base and buffers.compacts and not is_zero_tensor(tensor):
        _check_storage(tensor, tensor.untyped_storage(), layout)
        base = tensor.detach().as_strided(layout.base.shape, layout.base.strides)
        return buffers.add_base(tensor, base, layout.base.expansion, add)
    if _has_lazy_values(tensor):
        held = torch.empty_like(tensor, requires_grad=False).copy_(tensor.detach())
        layout = _layout(held.dtype, held.shape, held.stride())
    storage = held.untyped_storage()
    _check_storage(held, storage, layout)
    if not held.is_cpu:
        return _add_on_device(tensor, held, layout, buffers)
    address = held.data_ptr()
    view = (address, layout.spec, held.stride() if layout.dims else None)
    index = buffers.find(tensor, view)
    if index is not None:
        return index
    keep: object = storage
    if buffers.lend and held is tensor and (keep := lending.lend(tensor, storage)) is None:
        keep = held = devices.as_bits(tensor.detach()).clone().view(tensor.dtype)
        address, layout = held.data_ptr(), _layout(held.dtype, held.shape, held.stride())
    memory = (
        (address, layout.reach) if layout.dims is None else (address, layout.itemsize, layout.dims)
    )
    return buffers.add(tensor, view, layout.spec, memory, keep)


def _add_on_device(
    tensor: torch.Tensor, held: torch.Tensor, layout: _Layout, buffers: "Buffers"
) -> int:
    """The core takes a device's bytes only in a row, so a tensor with gaps is packed there."""
    spec: Spec = (f"torch:{held.device.type}", *layout.spec[1:])
    view = (held.device, held.data_ptr(), spec, held.stride())
    index = buffers.find(tensor, view)
    if index is not None:
        return index
    original, steps = held, zip(held.shape, held.stride(), spec[3], strict=True)
    if (
        (buffers.snapshot and held is tensor)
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
    return buffers.add(tensor, view, spec, memory, keep)


def add_all(items: list[Any], buffers: "Buffers") -> list[int] | None:
    """The buffer of each item, if all are distinct tensors that a spec describes in full."""
    if len(set(map(id, items))) == len(items) and all(map(_is_plain, items)):
        return [add(tensor, buffers) for tensor in items]
    return None


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and not value.is_meta
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.requires_grad or value.__dict__)
        and not (_HAS_NAMES and any(value.names))  # type: ignore[attr-defined,unused-ignore]
    )


def build(spec: Spec, block: "Block") -> torch.Tensor:
    kind, name, shape, strides = spec
    if 0 in shape:
        tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, name), device="cpu")
    else:
        flat = torch.frombuffer(block, dtype=getattr(torch, name))
        tensor = flat if strides == (1,) else flat.as_strided_(shape, strides)
    if placement.stays_on_host(kind) or (moved := on_device(spec)) is None:
        return tensor
    return devices.copy(moved, tensor)


def on_device(spec: Spec) -> torch.Tensor | None:
    if placement.stays_on_host(spec[0]):
        return None
    device = devices.destination(spec[0])
    return None if device.type == "cpu" else devices.allocate(device, dtype(spec), *spec[2:])


def alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def is_expanded(tensor: torch.Tensor) -> bool:
    return (
        is_dense(tensor) and _layout(tensor.dtype, tensor.shape, tensor.stride()).base is not None
    )


def expand(base: torch.Tensor, how: expansion.Expansion) -> torch.Tensor:
    steps = zip(base.shape, how.shape, base.stride(), strict=True)
    strides = how.strides
    if strides is None:
        strides = tuple(step if has == count else 0 for has, count, step in steps)
    return base.as_strided(how.shape, strides).detach()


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
    layout = _layout(out.dtype, out.shape, out.stride())
    _check_storage(out, out.untyped_storage(), layout)
    # Autograd must notice if this overwrites something that it saved.
    torch.autograd.graph.increment_version(out)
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
        tensor = torch.empty_like(tensor, requires_grad=False).copy_(tensor.detach())
    shape, strides, storage = tensor.shape, tensor.stride(), tensor.untyped_storage()
    layout = _layout(tensor.dtype, shape, strides)
    _check_storage(tensor, storage, layout)
    start = tensor.data_ptr() if tensor.is_cpu else devices.device_buffer(tensor, layout.reach)
    if layout.dims is None:
        return (start, layout.reach), layout.spec[1], storage
    dims = [(count, step * layout.itemsize) for count, step in zip(shape, strides, strict=True)]
    return (start, layout.itemsize, dims), layout.spec[1], storage


def device_operand(tensor: torch.Tensor) -> tuple[Memory, str]:
    """Like `operand`, for reading a tensor on a device. The memory keeps itself alive."""
    if not is_dense(tensor):
        raise ValueError("is not a plain dense tensor")
    _check_storage(
        tensor, tensor.untyped_storage(), _layout(tensor.dtype, tensor.shape, tensor.stride())
    )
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
