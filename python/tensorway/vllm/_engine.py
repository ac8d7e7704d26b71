"""The class that vLLM makes in each worker for ``backend="tensorway"``."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from tensorway._compat import vllm as compat
from tensorway._errors import MismatchError
from tensorway._transfer import put
from tensorway.vllm._clients import as_client
from tensorway.vllm._messages import InitInfo, UpdateInfo
from tensorway.vllm._receiver import LoadWeights, Receiver


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """One `update_weights` is a whole update, so starting and finishing one do next to nothing."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._receivers: dict[torch.nn.Module, Receiver] = {}
        self._main = self._receiver()
        self._has_updated = False

    def _receiver(self) -> Receiver:
        """That of the model which vLLM is updating, which may be a draft model."""
        if self.model not in self._receivers:
            if compat.WORKER_RELOADS:  # Such a vLLM gives an engine nothing but the model.
                config, device = None, next(self.model.parameters()).device
            else:
                config, device = self.model_config, self.device
            self._receivers[self.model] = Receiver(self.model, config, device)
        return self._receivers[self.model]

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """There is no group to form. This is the one call that vLLM allows outside an update."""
        self._main.prefetch(init_info)

    def start_weight_update(self) -> None:
        self._has_updated = False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._update(lambda: self.parse_update_info(update_info), None)
        torch.accelerator.synchronize()

    def parse_update_info(self, update_dict: dict[str, Any]) -> Any:
        parse = functools.partial(super().parse_update_info, update_dict)
        try:
            return parse()
        except ValueError:
            # vLLM 0.24's worker calls this once it has taken the model apart, so it is an update
            # that has failed.
            if compat.WORKER_RELOADS:
                self._update(parse, None)
            raise

    def receive_weights(
        self, update_info: UpdateInfo, load_weights: LoadWeights | None = None
    ) -> None:
        """vLLM 0.24's worker calls this in place of `update_weights`."""
        self._update(lambda: update_info, load_weights)

    def _update(self, parse: Callable[[], UpdateInfo], load_weights: LoadWeights | None) -> None:
        self._receiver().update(parse, load_weights)
        self._has_updated = True

    def finish_weight_update(self) -> None:
        if not self._has_updated:
            raise MismatchError("no update_weights came between the update's start and its finish")

    def shutdown(self) -> None:
        self._main.close()

    @staticmethod
    def trainer_send_weights(
        iterator: Iterable[tuple[str, torch.Tensor]], trainer_args: Mapping[str, Any]
    ) -> None:
        """vLLM 0.24's side for a trainer, whose caller starts and finishes the update.

        ``trainer_args["client"]`` is one of what `Sender` takes as `engines`.
        """
        copies = {name: tensor.detach().clone() for name, tensor in iterator}
        with put(copies, copy=False, label="vllm update") as ref:
            as_client(trainer_args["client"]).update_weights({"ref": ref.to_token()})
