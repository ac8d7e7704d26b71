"""The Ray Direct Transport plug-in. Importing this module registers it."""

import contextlib
import sys
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from tensorway import _native, _process, _versions
from tensorway._ref import Ref
from tensorway._transfer import fetch, put

_versions.require("torch", torch.__version__)

# What `set_target_device_for_ref` may name. The last is the device of a plug-in, if it has one.
_DEVICES = ["cpu", "cuda", "hpu", "mtia", "npu", "xpu", torch._C._get_privateuse1_backend_name()]


@dataclass
class _Metadata(TensorTransportMetadata):
    ref: Ref = field(kw_only=True)


@dataclass(eq=False)
class _Fetch(FetchRequest):
    ref: Ref
    targets: list[Any] | None
    call: int = 0
    """Tells the `ray.get` that asked for it from any other whose requests are still alive."""
    arrived: bool = False


class _Pending(threading.local):
    """The fetches that this thread's ``ray.get`` has asked for, and not yet waited for."""

    def __init__(self) -> None:
        # Weak, since Ray drops its requests without a word if it fails before waiting.
        self.fetches: list[weakref.ref[_Fetch]] = []


_pending = _Pending()


def _calling_get() -> int:
    """Ray asks for all of a call's fetches from one frame, two above the transport's method."""
    return id(sys._getframe(3))


def _describe(tensors: list[torch.Tensor]) -> list[Any]:
    """Each shape and dtype. Equal ones are one object, which pickles once."""
    distinct: dict[Any, Any] = {}
    pairs = ((() if tensor.is_nested else tuple(tensor.shape), tensor.dtype) for tensor in tensors)
    return [distinct.setdefault(pair, pair) for pair in pairs]


def _make_ray_forget(obj_id: str) -> None:
    """Ray has stored the tensors already, and never frees those that a transport has refused."""
    with contextlib.suppress(AttributeError, ImportError):  # These names are Ray's own.
        from ray._private.worker import global_worker

        global_worker.rdt_manager.rdt_store.pop_object(obj_id)


def _get(fetches: list[_Fetch], timeout: float | None, cancel: _native.Cancel | None) -> None:
    outs = [wanted.targets for wanted in fetches]
    refs = [wanted.ref for wanted in fetches]
    values = fetch(refs, outs if any(outs) else None, timeout, False, cancel)
    for wanted, value in zip(fetches, values, strict=True):
        wanted.tensors, wanted.arrived = wanted.targets or value, True


class Lending(TensorTransportManager):
    """Serves the returned tensors where they are, until Ray's reference count frees them."""

    name, copies = "tensorway", False

    def __init__(self) -> None:
        self._held: dict[str, Ref] = {}
        self._receiving: dict[str, _native.Cancel] = {}

    def tensor_transport_backend(self) -> str:
        return self.name.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Metadata:
        # A retried task describes the same object again.
        if obj_id not in self._held:
            try:
                self._held[obj_id] = put(rdt_object, copy=self.copies, label=f"ObjectRef({obj_id})")
            except BaseException:
                _make_ray_forget(obj_id)
                raise
        # Ray only checks this against `_DEVICES`. The value itself says where each tensor was.
        return _Metadata(_describe(rdt_object), "cpu", ref=self._held[obj_id])

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        # The value is this process's own, so releasing it waits for nobody.
        if ref := self._held.pop(obj_id, None):
            ref.release()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        wanted = _Fetch(obj_id, [], tensor_transport_metadata.ref, target_buffers)
        cancel = self._receiving[obj_id] = _native.Cancel()
        try:
            _get([wanted], None, cancel)
        finally:
            self._receiving.pop(obj_id, None)
        return wanted.tensors

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        if cancel := self._receiving.get(obj_id):
            cancel.set()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        """Only notes the fetch: Ray asks for all of a ``ray.get`` before it waits for any."""
        wanted = _Fetch(obj_id, [], tensor_transport_metadata.ref, target_buffers, _calling_get())
        _pending.fetches.append(weakref.ref(wanted))
        return wanted

    def wait_fetch_complete(self, fetch_request: Any, timeout: float = -1) -> list[Any]:
        wanted: _Fetch = fetch_request
        if not wanted.arrived:
            noted, _pending.fetches = _pending.fetches, []
            # The traceback of a `ray.get` that has failed keeps its requests alive.
            alive = [other for weak in noted if (other := weak()) and other is not wanted]
            others = [other for other in alive if other.call == wanted.call]
            limit = _process.node().timeout
            _get([*others, wanted], limit if timeout < 0 else min(limit, timeout), None)
        return wanted.tensors

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise NotImplementedError("Ray never sends through a one-sided transport")


class Copying(Lending):
    """Copies the returned tensors at once, so that the actor may change them."""

    name, copies = "tensorway_copy", True


for _transport in (Lending, Copying):
    # Ray raises if it has passed the registration on from another process already.
    with contextlib.suppress(ValueError):
        register_tensor_transport(_transport.name, _DEVICES, _transport, torch.Tensor)
