"""What each collective is given, and what must come of it.

A size is that of the largest buffer. Part `j` of rank `r`'s input holds a pattern plus
`seed + r + 64 * j`: whole numbers so small that their sums are exact in any order.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorway.cli._common.errors import CommandError

Floats: TypeAlias = NDArray[np.float32]

BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "allgather": lambda n: (n - 1) / n,
    "reducescatter": lambda n: (n - 1) / n,
    "gather": lambda n: (n - 1) / n,
    "scatter": lambda n: (n - 1) / n,
    "alltoall": lambda n: (n - 1) / n,
    "sendrecv": lambda n: 1,
}
"""From the number of ranks to the share of the size that the busiest link must carry."""

# Its length is prime, so bytes that land a whole segment or slot away do not match.
_PATTERN = (np.arange(65_521) * 7 % 1021).astype(np.float32)


def _pieces(part: Floats) -> Iterator[tuple[Floats, Floats]]:
    for start in range(0, part.size, _PATTERN.size):
        piece = part[start : start + _PATTERN.size]
        yield piece, _PATTERN[: piece.size]


class Buffers:
    """One rank's arrays for one call, with a row for each part. The root is rank 0."""

    def __init__(self, operation: str, nbytes: int, rank: int, ranks: int) -> None:
        self._operation, self._rank, self._ranks, self._seed = operation, rank, ranks, 0
        at_root = ranks if rank == 0 else 0
        inputs, outputs = {
            "allgather": (1, ranks),
            "reducescatter": (ranks, 1),
            "gather": (1, at_root),
            "scatter": (at_root, 1),
            "alltoall": (ranks, ranks),
            "sendrecv": (1, 1),
        }.get(operation, (1, None))
        count = max(nbytes // 4 // (1 if outputs is None or operation == "sendrecv" else ranks), 1)
        self.input: Floats = np.zeros((inputs, count), np.float32)
        self.output = self.input if outputs is None else np.zeros((outputs, count), np.float32)

    def fill(self, seed: int) -> None:
        self._seed = seed
        for index, part in enumerate(self.input):
            for piece, pattern in _pieces(part):
                np.add(pattern, seed + self._rank + 64 * index, out=piece)

    def check(self) -> None:
        me, everyone = self._rank, range(self._ranks)
        for index, part in enumerate(self.output):
            # The ranks that are summed, and which part of theirs.
            senders, which = {
                "allreduce": (everyone, 0),
                "reduce": (everyone, 0),
                "broadcast": ([0], 0),
                "reducescatter": (everyone, me),
                "scatter": ([0], me),
                "alltoall": ([index], me),
                "sendrecv": ([(me - 1) % self._ranks], 0),
            }.get(self._operation, ([index], 0))
            if self._operation == "reduce" and me > 0:
                return  # Gloo leaves partial sums there.
            offset = sum(self._seed + sender + 64 * which for sender in senders)
            expected = _PATTERN[: part.size] * len(senders) + offset
            if not all(np.array_equal(got, expected[: got.size]) for got, _ in _pieces(part)):
                raise CommandError(f"wrong result of {self._operation} on rank {me}")
