"""Reduces every kind of torch tensor to dense ones, for pickling.

Pickles name `_dress`, `_join` and the other rebuilders here, so those names are part of the format.
"""

from typing import TYPE_CHECKING, Any

import torch

from tensorway._compat.torch import tensors as internals
from tensorway._values import tensors
from tensorway._values.dense import leaf

if TYPE_CHECKING:
    from tensorway._values.pack import Buffers

TYPES = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)

_USUAL_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def reduce(value: Any, buffers: "Buffers") -> Any:
    """How to pickle one of `TYPES` with its bytes left out."""
    if not isinstance(value, torch.Tensor):
        return _reduce_storage(value)
    kind = type(value)
    if tensors.is_dense(value) and kind.__reduce_ex__ in _USUAL_REDUCERS:
        names = getattr(value, "names", ())
        if kind is torch.Tensor and not value.__dict__ and not any(names):
            return leaf, (tensors.add(value, buffers), value.requires_grad)
        with internals.without_subclass_overrides():
            plain = value.detach().rename(None) if any(names) else value.detach()  # type: ignore[attr-defined,unused-ignore]
        stand_in = buffers.stand_in(value, plain, tensors.add)
        return _dress, (stand_in, kind, value.requires_grad, names), _state(value), None, None, _set
    if kind is torch.Tensor and value.layout not in (torch.strided, torch.jagged):
        return _join, (value.layout, value.shape, value.requires_grad, *_split(value.detach()))
    # torch's own reducers come down to dense tensors and storages. Calling them here gets past
    # the serializer that Ray registers for tensors.
    reduced: Any = value.__reduce_ex__(5)  # type: ignore[no-untyped-call]
    return (_nest, reduced[1]) if reduced[0] is internals.rebuild_nested else reduced


def _nest(buffer: torch.Tensor, *shapes: torch.Tensor) -> Any:
    """Its sizes, strides and offsets belong on the host, whatever the ``device=`` of the get."""
    if shapes[0].stride()[0] == 0 < len(shapes[0]):  # A placeholder, which has no real sizes.
        return torch.nested.nested_tensor([buffer.new_empty(0)] * len(shapes[0]))
    return internals.rebuild_nested(buffer, *(each.cpu() for each in shapes))


def _state(tensor: torch.Tensor) -> Any:
    return internals.get_state(tensor) or None


def _set(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        internals.set_state(tensor, state)
    else:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]


def _dress(plain: torch.Tensor, kind: Any, requires_grad: bool, names: Any) -> torch.Tensor:
    if any(names):
        plain = plain.rename(*names)  # type: ignore[attr-defined,unused-ignore]
    dressed: torch.Tensor = internals.make_subclass(kind, plain, requires_grad)
    return dressed


def _split(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_mkldnn:
        return (tensor.to_dense(),)
    if tensor.layout is torch.sparse_coo:
        return *internals.coo_parts(tensor), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _join(layout: torch.layout, shape: Any, requires_grad: bool, *parts: Any) -> torch.Tensor:
    options: dict[str, Any] = {"size": shape, "device": parts[0].device, "check_invariants": False}
    tensor: torch.Tensor
    if len(parts) == 1:
        tensor = parts[0].to_mkldnn()
    elif layout is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=parts[2], **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
    return tensor.requires_grad_() if requires_grad else tensor


def _reduce_storage(storage: Any) -> Any:
    typed = isinstance(storage, torch.TypedStorage)
    untyped = internals.untyped(storage) if typed else storage
    as_bytes = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return _storage_of, (as_bytes, storage.dtype if typed else None)


def _storage_of(as_bytes: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = as_bytes.untyped_storage()
    if storage.nbytes() < len(as_bytes):  # A placeholder, but a view of it must be in bounds.
        storage = as_bytes.new_empty(len(as_bytes)).untyped_storage()
    return storage if dtype is None else internals.typed(storage, dtype)
