"""Matrices of bytes, of which any box can be made or checked without the rest."""

import functools
import random
from collections.abc import Iterator
from typing import Literal

import numpy as np

import tensorway as tw
from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import KIB, MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._payload import Bytes

Axis = Literal["rows", "columns"]

# A row of 4096 bfloat16 numbers.
_WIDTH = 8 * KIB
# Each row is a window on one block of noise, which moves with the seed, the matrix and the row.
_WINDOWS, _MATRIX_STEP, _ROW_STEP = 1_048_573, 104_729, 509


def shape_of(case: Case) -> tuple[int, int]:
    if case.size % _WIDTH:
        raise CommandError(f"sync takes sizes that are multiples of 8KiB, not {case}")
    return case.size // _WIDTH, _WIDTH


@functools.cache
def _noise(rows: int, columns: int) -> bytes:
    return random.Random(0).randbytes(_WINDOWS + rows * _ROW_STEP + columns)


def matrix(shape: tuple[int, int], number: int, seed: int) -> Bytes:
    """A read-only view, which takes no memory of its own."""
    start = (seed + number * _MATRIX_STEP) % _WINDOWS
    return np.ndarray(shape, np.uint8, _noise(*shape), start, (_ROW_STEP, 1))


def compare(number: int, landed: Bytes, expected: Bytes) -> None:
    step = max(1, MIB // max(1, expected.shape[1]))
    if landed.shape != expected.shape or not all(
        np.array_equal(landed[at : at + step], expected[at : at + step])
        for at in range(0, len(expected), step)
    ):
        raise CommandError(f"wrong result: tensor {number} differs")


class Boxes:
    """One rank's box of each of `count` matrices, as uneven as ``torch.chunk`` makes them."""

    def __init__(
        self, count: int, shape: tuple[int, int], axis: Axis = "rows", rank: int = 0, ranks: int = 1
    ) -> None:
        box, dim = [slice(0, size) for size in shape], int(axis == "columns")
        step = -(-shape[dim] // ranks)
        box[dim] = slice(min(rank * step, shape[dim]), min((rank + 1) * step, shape[dim]))
        self._shape, self._box = shape, tuple(box)
        local = [side.stop - side.start for side in box]
        self.arrays = {f"layer.{n}": np.full(local, 1, np.uint8) for n in range(count)}
        self.nbytes = count * local[0] * local[1]

    @functools.cached_property
    def shards(self) -> dict[str, tw.Shard]:
        offset = [side.start for side in self._box]
        return {name: tw.Shard(array, offset, self._shape) for name, array in self.arrays.items()}

    def _beside(self, seed: int) -> Iterator[tuple[int, Bytes, Bytes]]:
        for number, array in enumerate(self.arrays.values()):
            yield number, array, matrix(self._shape, number, seed)[self._box]

    def fill(self, seed: int) -> None:
        for _, array, expected in self._beside(seed):
            array[:] = expected

    def check(self, seed: int) -> None:
        for number, array, expected in self._beside(seed):
            compare(number, array, expected)
