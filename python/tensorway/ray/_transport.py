"""Registers the names of the transports with Ray. The wrappers in `_rdt` do their work."""

import contextlib
from typing import Any, NoReturn

import torch
from ray.experimental import CommunicatorMetadata, TensorTransportManager, register_tensor_transport

from tensorway import _compat
from tensorway._compat.ray import hooks
from tensorway.ray._rdt import source

_compat.require_version("torch", torch.__version__)


class Transport(TensorTransportManager):
    def tensor_transport_backend(self) -> str:
        return "TENSORWAY"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        hooks.require("transport")
        return True

    def get_communicator_metadata(self, *args: Any, **kwargs: Any) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def _unreachable(self, *args: Any, **kwargs: Any) -> NoReturn:
        hooks.require("transport")
        raise NotImplementedError("Ray has taken a path around Tensorway's wrappers")

    extract_tensor_transport_metadata = garbage_collect = _unreachable
    send_multiple_tensors = recv_multiple_tensors = abort_transport = _unreachable


for _name in source.COPIES:
    # Ray raises if it has passed the registration on from another process already.
    with contextlib.suppress(ValueError):
        register_tensor_transport(_name, ["cpu", "cuda"], Transport, torch.Tensor)
