"""Keeps a lent torch tensor's bytes where they are, and finds its counter of writes.

Holding a tensor or its storage is not enough: ``resize_`` and ``share_memory_`` free the bytes
under both. So their ownership moves to an object that the storage and the lent value share.
"""

import torch

from tensorway._compat.torch.memory import deleter_offset, share_ownership, version_counter
from tensorway._values.guards import Lent


def lend(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Lent | None:
    """What keeps the bytes of a tensor on the CPU alive. `None` if they have to be copied."""
    if tensor.numel() == 0 or (storage.is_shared() and not storage.resizable()):
        return watch(tensor, storage, storage)
    if deleter_offset() is None or storage.is_shared() or _may_be_pinned(tensor):
        return None
    return watch(tensor, storage, share_ownership(storage))


def watch(tensor: torch.Tensor, storage: torch.UntypedStorage, holder: object) -> Lent:
    """Adds the tensor's version counter, unless that also counts writes to other elements."""
    if tensor.nbytes < storage.nbytes() or tensor.is_inference():
        return Lent(holder)
    # An alias keeps the counter alive even if the owner gives its tensor another.
    alias = tensor.detach()
    return Lent((holder, alias), version_counter(alias))


def _may_be_pinned(tensor: torch.Tensor) -> bool:
    """The allocator of pinned memory finds its records through the storage's deleter."""
    return bool(torch.cuda.is_initialized() and tensor.is_pinned())  # type: ignore[no-untyped-call]
