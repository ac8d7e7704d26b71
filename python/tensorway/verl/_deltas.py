"""The copy of the weights that each side keeps between syncs, so that only changes need move."""

from typing import Any, NamedTuple

import torch

from tensorway._ref import Ref
from tensorway._sync.buckets import release
from tensorway._transfer import get, put


class Key(NamedTuple):
    """With this a reader can make room for a weight, and one that changes its form starts anew."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Sent:
    """The trainer's copy. Each weight replaces its base at once, so it is one model's size."""

    def __init__(self) -> None:
        self._refs: dict[Key, Ref] = {}
        self._fresh: set[Key] = set()

    def store(self, key: Key, tensor: torch.Tensor) -> Ref:
        # A base that a reader may be reading in this sync must not be released.
        if key in self._fresh:
            raise ValueError(f"the weight {key.name!r} comes twice in one sync")
        base = self._refs.get(key)
        # With no base, `put` would make its copy on the tensor's device, and fill that up.
        ref = put(
            tensor.cpu() if base is None else tensor, base=base, label=f"verl {key.name}"[:200]
        )
        self._refs[key] = ref
        self._fresh.add(key)
        release([] if base is None else [base])
        return ref

    def end_sync(self, is_whole: bool) -> None:
        if is_whole:
            release([self._refs.pop(key) for key in self._refs.keys() - self._fresh])
        self._fresh.clear()


class Received:
    """A rollout worker's copy. The get checks it by hash, so it need not be of the last sync."""

    def __init__(self) -> None:
        self._tensors: dict[Key, torch.Tensor] = {}

    def update(self, keys: list[Key], refs: list[Ref], **options: Any) -> list[torch.Tensor]:
        for key in keys:
            if key not in self._tensors:
                self._tensors[key] = torch.empty(key.shape, dtype=key.dtype, device="cpu")
        tensors = [self._tensors[key] for key in keys]
        get(refs, out=tensors, delta=True, **options)
        return tensors

    def keep_only(self, keys: set[Key]) -> None:
        self._tensors = {key: self._tensors[key] for key in keys}
