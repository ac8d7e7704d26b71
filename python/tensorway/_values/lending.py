"""Keeps a lent torch tensor's bytes where they are, whatever its owner does with the tensor.

Holding a tensor or its storage is not enough: ``resize_`` and ``share_memory_`` free the bytes
under both.
"""

import ctypes
import weakref
from collections.abc import Callable

import torch


def _storage_address(tensor: torch.Tensor) -> int:
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize


address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _storage_address)
"""Like ``data_ptr``, which would make a tensor that is already lent copy itself."""

_anchors: "weakref.WeakValueDictionary[tuple[int, int], ctypes.Array[ctypes.c_char]]"
_anchors = weakref.WeakValueDictionary()


def lend(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[torch.Tensor, object]:
    """A tensor to read in place of `tensor`, and what keeps its bytes alive."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if storage.resizable():
        # Copy-on-write: the clone keeps these bytes, and the owner moves if it writes.
        try:
            clone = torch._lazy_clone(tensor)
        except RuntimeError:  # It refuses memory from a custom allocator.
            clone = _copy_of(tensor)
        return clone, clone
    # An array may point into a storage that cannot be resized, so its bytes must not move. Only
    # `share_memory_` could free them, and it leaves a shared storage alone.
    if storage.is_shared() or tensor.numel() == 0:
        return tensor, storage
    if hasattr(storage, "_swap_data_ptr_") and not _may_be_pinned(tensor):
        return tensor, _anchor(storage)
    clone = _copy_of(tensor)
    return clone, clone


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return as_bits(tensor).clone().view(tensor.dtype)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that torch can copy, which it cannot do for sub-byte dtypes such as ``int4``."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _may_be_pinned(tensor: torch.Tensor) -> bool:
    """The allocator of pinned memory finds its records through the storage, so leave that be."""
    return bool(torch.cuda.is_initialized() and tensor.is_pinned())  # type: ignore[no-untyped-call]


def _anchor(storage: torch.UntypedStorage) -> object:
    """Moves ownership of the bytes, not the bytes, to an object that the storage only refers to."""
    key = (storage._cdata, storage.data_ptr())
    anchor = _anchors.get(key)
    if anchor is None:
        anchor = _anchors[key] = (ctypes.c_char * storage.nbytes()).from_address(key[1])
        owner = torch.frombuffer(anchor, dtype=torch.uint8).untyped_storage()
        storage._swap_data_ptr_(owner)  # type: ignore[attr-defined]
        anchor.owner = owner  # type: ignore[attr-defined]
    return anchor
