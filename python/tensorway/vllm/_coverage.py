"""Finds the parameters that an update does not fill.

vLLM checks only that each parameter's loader has been called. That passes an update with
``q_proj`` and no ``k_proj``, since both go into ``qkv_proj``. So this counts the bytes written.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_WRITES = (torch.Tensor.copy_, torch.Tensor.fill_, torch.Tensor.zero_)
_BASIC_INDEX = (int, slice, EllipsisType, NoneType)


class Coverage(TorchFunctionMode):
    """Notes the writes into `parameters` that this thread makes within a ``with`` block.

    Each has a name, a tensor, and the number of bytes that must be written. `ties` gives the same
    value for names that are one parameter.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, torch.Tensor, int]], ties: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._ties = ties
        self._needed: dict[str, int] = {}
        self._spans: dict[torch.UntypedStorage, list[tuple[range, str]]] = defaultdict(list)
        # A loader may run twice, so each view counts once.
        self._written: dict[str, dict[tuple[object, ...], int]] = defaultdict(dict)
        self._reported: set[str] = set()
        for name, tensor, nbytes in parameters:
            self._needed[name] = nbytes
            self._spans[tensor.untyped_storage()].append((_span(tensor), name))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _WRITES:
            self._note(args[0])
        elif func is torch.Tensor.__setitem__:
            tensor, index = args[:2]
            steps = index if isinstance(index, tuple) else (index,)
            # Any other index would read the parameter, so it stands for all of it.
            self._note(tensor[index] if all(type(s) in _BASIC_INDEX for s in steps) else tensor)
        return func(*args, **(kwargs or {}))

    def _note(self, view: torch.Tensor) -> None:
        for span, name in self._spans.get(view.untyped_storage(), ()):
            if (start := _span(view).start) in span:
                self._written[name][start, view.shape, view.stride()] = view.nbytes

    def add_reported(self, names: Iterable[str]) -> None:
        """Takes `load_weights`' word for parameters that it has written in some unseen way."""
        self._reported.update(names)

    def gaps(self) -> dict[str, str]:
        """For each parameter that has not been filled, how far it has got."""
        found, filled = {}, set()
        for name, needed in self._needed.items():
            written = sum(self._written[name].values())
            if written >= needed or (not written and name in self._reported):
                filled.add(self._ties.get(name, name))
            else:
                found[name] = f"only {written} of its {needed} bytes" if written else "nothing"
        return {
            name: gap for name, gap in found.items() if self._ties.get(name, name) not in filled
        }


def find_ties(model: torch.nn.Module) -> dict[str, str]:
    """Each parameter's first name, by all of its names."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first.setdefault(id(parameter), name) for name, parameter in named}


def _span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)
