"""Dense torch tensors on the CPU."""

import functools
from typing import TYPE_CHECKING, Any

import torch

from tensorway import _versions
from tensorway._values import lending
from tensorway._values.dense import Memory, Spec, check_fit, in_order, packed_strides

if TYPE_CHECKING:
    from tensorway._native import Block
    from tensorway._values.pack import Buffers

_versions.require("torch", torch.__version__)


@functools.cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's own storage holds its elements, in this process's memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _has_lazy_values(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def _check_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """FSDP and others free a storage and keep its tensors, whose bytes are then not there."""
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        reach = 1 + sum((count - 1) * stride for count, stride in dims)
    if reach and (tensor.storage_offset() + reach) * tensor.itemsize > storage.nbytes():
        raise ValueError("has a storage that has been freed or shrunk")


def _in_order(tensor: torch.Tensor, address: int, by: tuple[int, ...]) -> Memory:
    size = tensor.itemsize
    return in_order(address, size, tensor.shape, [size * step for step in tensor.stride()], by)


def add(tensor: torch.Tensor, buffers: "Buffers") -> int:
    held, storage = tensor, tensor.untyped_storage()
    if _has_lazy_values(tensor):
        held = torch.empty_like(tensor, requires_grad=False).copy_(tensor.detach())
    else:
        _check_storage(tensor, storage)
    shape, dtype = tuple(tensor.shape), tensor.dtype
    view = (lending.address(held), dtype, shape, held.stride())
    index = buffers.find(tensor, view)
    if index is not None:
        return index
    keep: object = storage
    if held is not tensor:
        keep = held
    elif buffers.lend:
        held, keep = lending.lend(tensor, storage)
    address, strides = lending.address(held), held.stride()
    memory: Memory = (address, held.nbytes)
    if not held.is_contiguous():
        strides = packed_strides(shape, strides, 1)
        memory = _in_order(held, address, strides)
    return buffers.add(tensor, view, ("torch", _name(dtype), shape, strides), memory, keep)


def build(spec: Spec, block: "Block") -> torch.Tensor:
    _, name, shape, strides = spec
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, name), device="cpu")
    flat = torch.frombuffer(block, dtype=getattr(torch, name))
    return flat if strides == (1,) else flat.as_strided_(shape, strides)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def target(out: Any, spec: Spec) -> Memory:
    if not isinstance(out, torch.Tensor):
        raise ValueError("is a numpy array, but the value has a torch tensor")
    if not is_dense(out) or _has_lazy_values(out):
        raise ValueError("is not a plain dense tensor on the CPU")
    check_fit(tuple(out.shape), out.dtype, spec, getattr(torch, spec[1]))
    _check_storage(out, out.untyped_storage())
    # Autograd must notice if this overwrites something that it saved.
    torch.autograd.graph.increment_version(out)
    # Asking for the writable address also ends any sharing with a lent value.
    address = out.data_ptr()
    return (address, out.nbytes) if out.stride() == spec[3] else _in_order(out, address, spec[3])


def copy(to: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():
        to.copy_(source)
