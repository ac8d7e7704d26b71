"""The actor that every peer uses. Its values differ on every run, and are checked in full."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from tensorway.cli._common.errors import CommandError

_GLOO_GROUP = "bench"


@functools.lru_cache(maxsize=1)
def _pattern(count: int) -> torch.Tensor:
    """Small whole numbers, so that every sum is exact, with a prime period."""
    return (torch.arange(count, dtype=torch.int32) % 65_521).float()


class Rank:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._buffers: list[torch.Tensor] = []
        self._ready: deque[torch.Tensor] = deque()
        self._received: list[torch.Tensor] = []
        self._wanted = torch.empty(0)

    def prepare(self, count: int, seeds: Sequence[int]) -> None:
        """Fills a warm tensor of `count` numbers for each coming run."""
        if len(self._buffers) != len(seeds) or len(self._buffers[0]) != count:
            self._buffers = [torch.empty(count) for _ in seeds]
        for tensor, seed in zip(self._buffers, seeds, strict=True):
            torch.add(_pattern(count), seed + self._rank, out=tensor)
        self._ready = deque(self._buffers)

    def send(self, trigger: object = None) -> torch.Tensor:
        return self._ready.popleft()

    def receive(self, tensor: torch.Tensor) -> None:
        self._received.append(tensor)

    def check(self, count: int, seeds: Sequence[int], senders: Sequence[int]) -> None:
        """Each received tensor must be the sum of what `senders` made from its seed."""
        received, self._received = self._received, []
        for tensor, seed in zip(received, seeds, strict=True):
            self._wanted.resize_(count).copy_(_pattern(count)).mul_(len(senders))
            if not torch.equal(tensor, self._wanted.add_(sum(seed + rank for rank in senders))):
                raise CommandError(f"wrong result on rank {self._rank}")

    def join_gloo(self, size: int) -> None:
        from ray.util import collective

        self._gloo: Any = collective
        if not self._gloo.is_group_initialized(_GLOO_GROUP):
            self._gloo.init_collective_group(size, self._rank, "gloo", _GLOO_GROUP)

    def gloo_allreduce(self) -> None:
        tensor = self.send()
        self._gloo.allreduce(tensor, _GLOO_GROUP)
        self.receive(tensor)
