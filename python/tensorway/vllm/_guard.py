"""Keeps a model from running while its weights may be a mix of two versions."""

from typing import Any, NoReturn

import torch

from tensorway._errors import Error

_LOGITS = ("compute_logits", "compute_logits_local", "get_top_tokens")


class Guard:
    """Until it is removed, running `model` raises an error that gives `reason`."""

    def __init__(self, model: torch.nn.Module, reason: str) -> None:
        self._model, self._reason = model, reason
        self._hook = model.register_forward_pre_hook(self._refuse)
        # The replay of a CUDA graph runs no hook, but the logits are computed outside the graph.
        self._shadowed = {name: vars(model).get(name) for name in _LOGITS if hasattr(model, name)}
        vars(model).update(dict.fromkeys(self._shadowed, self._refuse))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "this engine's weights may be a mix of two versions, since no update has succeeded "
            f"after one that failed: {self._reason}"
        )

    def remove(self) -> None:
        self._hook.remove()
        for name, shadowed in self._shadowed.items():
            del vars(self._model)[name]
            if shadowed is not None:
                vars(self._model)[name] = shadowed
