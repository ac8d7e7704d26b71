"""The trainer and the rollout actors. Nothing in them depends on the transport."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ray.experimental import wait_tensor_freed

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.paths import last_path

_TEXT = "The trainer takes a step, and the rollout actors need its new weights at once."
_FREED_SECONDS = 60


class _Replica:
    """A copy of the model."""

    def open(self, folder: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokens = AutoTokenizer.from_pretrained(folder)(_TEXT, return_tensors="pt").input_ids
        if self._tokens.numel() < 2:
            raise CommandError(f"{folder} has no usable tokenizer")
        model: Any = AutoModelForCausalLM.from_pretrained(folder)
        self._model = model.float().eval()
        # Weights may load as a mapping of the file, and the first sync would pay to unshare it.
        for parameter in self._model.parameters():
            parameter.data = parameter.data.clone()

    @torch.no_grad()
    def logits(self) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._model(self._tokens).logits.numpy()
        return logits


class Trainer(_Replica):
    def open(self, folder: str) -> None:
        super().open(folder)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5, fused=True)
        # A state dict lists tied weights twice. Tensorway alone would send them once, so every
        # transport is given each parameter once, and all of them move the same bytes.
        self._weights = {name: p.detach() for name, p in self._model.named_parameters()}

    def size(self) -> tuple[int, int]:
        """The number of tensors that a sync moves, and their bytes."""
        return len(self._weights), sum(tensor.nbytes for tensor in self._weights.values())

    def step(self) -> float:
        """Takes an optimizer step, once gloo, which lends them, has let go of the weights."""
        for tensor in self._weights.values():
            wait_tensor_freed(tensor, _FREED_SECONDS)
        loss = self._model(self._tokens, labels=self._tokens).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss.detach())

    def weights(self) -> dict[str, torch.Tensor]:
        return self._weights


class Rollout(_Replica):
    @torch.no_grad()
    def load(self, weights: dict[str, torch.Tensor]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.copy_(weights[name])

    def path(self) -> str:
        return last_path()
