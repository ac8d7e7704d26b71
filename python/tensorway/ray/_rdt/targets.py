"""Keeps what `set_target_for_ref` and `set_target_device_for_ref` have named.

Ray holds targets weakly, and silently ignores them once one has gone. The tensors of a
``state_dict()`` go at once, although their memory lives on.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorway._compat.ray import hooks, rdt
from tensorway.ray._rdt import source

_FEW = 64


class _Weak:
    """A tensor that can be found for as long as anything else refers to its memory."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self._kind = {"dtype": tensor.dtype, "device": tensor.device}
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def revive(self) -> Any:
        """The tensor, another view of its memory, or else a new one like it."""
        import torch

        tensor, storage = self._tensor(), self.storage()
        if tensor is not None:
            return tensor
        if storage is None:
            return torch.empty(self._view[1], **self._kind)
        return torch.empty(0, **self._kind).set_(storage, *self._view)


@dataclass(frozen=True)
class _Target:
    tensors: list[Any] | None = None
    weak: list[_Weak] | None = None
    device: object = None


_targets: dict[str, _Target] = {}
_sweep_at = _FEW


def find(ref: Any) -> tuple[list[Any] | None, object]:
    """The tensors that a ref is to land in, or else the device."""
    target = _targets.get(ref.hex()) if _targets else None
    if target is None:
        return None, None
    if target.weak is None:
        return target.tensors, target.device
    if all(weak.storage() is None for weak in target.weak):
        return None, None
    return [weak.revive() for weak in target.weak], None


def filled(ref: Any) -> None:
    """Ray does not tell a borrower when a ref has gone, so once filled its targets become weak."""
    target = _targets.get(ref.hex())
    if target and target.tensors and not rdt.transport_info(ref.hex()):
        _targets[ref.hex()] = _Target(weak=list(map(_Weak, target.tensors)))


def forget(obj_id: str) -> None:
    _targets.pop(obj_id, None)


def _keep(ref: Any, target: _Target) -> None:
    global _sweep_at
    if len(_targets) >= _sweep_at:
        for obj_id in _targets.keys() - rdt.live_ids():
            forget(obj_id)
        _sweep_at = _FEW + 2 * len(_targets)
    _targets[ref.hex()] = target


def _set_tensors(original: Callable[..., None], manager: Any, ref: Any, tensors: Any) -> None:
    if rdt.transport_of(ref) in source.COPIES:
        _keep(ref, _Target(tensors=list(tensors) or None))
    else:
        original(manager, ref, tensors)


def _set_device(original: Callable[..., None], manager: Any, ref: Any, device: object) -> None:
    if rdt.transport_of(ref) in source.COPIES:
        import torch

        _keep(ref, _Target(device=torch.device(device)))  # type: ignore[call-overload,unused-ignore]
    else:
        original(manager, ref, device)


def _shut_down(original: Callable[..., None], manager: Any) -> None:
    """The ids of a new cluster can repeat those of the last."""
    _targets.clear()
    original(manager)


def install() -> None:
    hooks.wrap("set targets", _set_tensors)
    if rdt.HAS_TARGET_DEVICES:
        hooks.wrap("set target device", _set_device)
    hooks.wrap("shut down", _shut_down)
