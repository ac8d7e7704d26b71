"""Keeps a model from running while its weights may be a mix of two versions."""

from typing import Any, NoReturn

import torch

from tensorway._errors import Error


class Guard:
    """Until it is removed, running `model` raises an error that gives `reason`."""

    def __init__(self, model: torch.nn.Module, reason: str) -> None:
        self._model, self._reason = model, reason
        self._hook = model.register_forward_pre_hook(self._refuse)
        # The replay of a CUDA graph runs no hook, but the logits are computed outside the graph.
        self._shadowed = vars(model).get("compute_logits")
        vars(model)["compute_logits"] = self._refuse

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "this engine's weights may be a mix of two versions, since no update has succeeded "
            f"after one that failed: {self._reason}"
        )

    def remove(self) -> None:
        self._hook.remove()
        del vars(self._model)["compute_logits"]
        if self._shadowed is not None:
            vars(self._model)["compute_logits"] = self._shadowed
