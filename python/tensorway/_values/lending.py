"""Keeps a lent torch tensor's bytes where they are, and finds its counter of writes.

Holding a tensor or its storage is not enough: ``resize_`` and ``share_memory_`` free the bytes
under both. torch has no call for either job, so this reads and writes a few words of its C++
objects. It finds those words by experiment, and does without where an experiment fails.
"""

import ctypes
import functools

import torch

from tensorway._runtime.weak import WeakValues
from tensorway._values.guards import Lent

_WORD = ctypes.sizeof(ctypes.c_size_t)

_shared_owners = WeakValues[ctypes.Array[ctypes.c_char]]()


def lend(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Lent | None:
    """What keeps the bytes of a tensor on the CPU alive. `None` if they have to be copied."""
    if tensor.numel() == 0 or (storage.is_shared() and not storage.resizable()):
        return watch(tensor, storage, storage)
    if _deleter_offset() is None or storage.is_shared() or _may_be_pinned(tensor):
        return None
    return watch(tensor, storage, _share_ownership(storage))


def watch(tensor: torch.Tensor, storage: torch.UntypedStorage, holder: object) -> Lent:
    """Adds the tensor's version counter, unless that also counts writes to other elements."""
    offsets = _counter_offsets()
    if offsets is None or tensor.nbytes < storage.nbytes() or tensor.is_inference():
        return Lent(holder)
    # An alias keeps the counter alive even if the owner gives its tensor another.
    alias = tensor.detach()
    counter = ctypes.c_size_t.from_address(alias._cdata + offsets[0]).value
    return Lent((holder, alias), (counter + offsets[1], 4) if counter else None)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that torch can copy, which it cannot do for sub-byte dtypes such as ``int4``."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def words(address: int) -> list[int]:
    """The start of a ``TensorImpl`` or a ``StorageImpl``, both of which are longer."""
    return list((ctypes.c_size_t * 8).from_address(address))


def _may_be_pinned(tensor: torch.Tensor) -> bool:
    """The allocator of pinned memory finds its records through the storage's deleter."""
    return bool(torch.cuda.is_initialized() and tensor.is_pinned())  # type: ignore[no-untyped-call]


def _share_ownership(storage: torch.UntypedStorage) -> object:
    """Moves ownership of the bytes to a Python object, of which the storage holds one reference.

    The bytes stay where they are, so arrays and DLPack exports of them stay valid. torch's own
    ``_swap_data_ptr_`` would also leave the storage unable to be resized.
    """
    key, offset = (storage._cdata, storage.data_ptr()), _deleter_offset() or 0
    shared = _shared_owners.get(key)
    if shared is None:
        shared = (ctypes.c_char * storage.nbytes()).from_address(key[1])
        owner = torch.frombuffer(shared, dtype=torch.uint8).untyped_storage()
        shared.owner = owner  # type: ignore[attr-defined]
        pair = ctypes.c_size_t * 2
        ours, theirs = (pair.from_address(each._cdata + offset) for each in (owner, storage))
        # No call comes between these reads and writes, so no other Python thread can run.
        ours[:], theirs[:] = theirs[:], ours[:]  # type: ignore[assignment]
        _shared_owners.add(key, shared)
    return shared


@functools.cache
def _deleter_offset() -> int | None:
    """Where a storage has the deleter of its bytes and that deleter's argument, side by side.

    They follow the address of the bytes, which for the default allocator is also the argument.
    """
    storage = torch.empty(64, device="cpu").untyped_storage()
    found = [at for at, word in enumerate(words(storage._cdata)) if word == storage.data_ptr()]
    return (found[0] + 1) * _WORD if len(found) == 2 and found[1] - found[0] <= 2 else None


@functools.cache
def _counter_offsets() -> tuple[int, int] | None:
    """Where a tensor points to its version counter, and where that has its count."""
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        # All three have one storage, but `data` has a counter of its own.
        first, second, other = tensor.detach(), tensor.detach(), tensor.data
        triples = zip(*(words(each._cdata) for each in (first, second, other)), strict=True)
        found = [(at, a) for at, (a, b, c) in enumerate(triples) if a == b != c and a and c]
        if len(found) != 1:
            return None
        while tensor._version < 101:
            torch.autograd.graph.increment_version(tensor)
    ((at, counter),) = found
    counts = list((ctypes.c_uint32 * 6).from_address(counter))
    return (at * _WORD, 4 * counts.index(101)) if 101 in counts else None
