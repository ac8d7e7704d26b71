"""The bytes that benchmarks move: different on every run, and checked in full on arrival."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case

Bytes = NDArray[np.uint8]
T = TypeVar("T")

# Each chunk of a value is a window on one block of noise, so filling and checking run at memory
# speed and allocate next to nothing. The number of windows is prime, so the window changes with
# the seed and with the chunk's position: stale and misplaced bytes both fail.
_CHUNK = MIB
_WINDOWS = 1_048_573
_WINDOW_STEP = 104_729

# Sources rotate through this much memory, well beyond a last-level cache, within two caps.
_ROTATION_BYTES = 512 * MIB
_ROTATION_VALUES = 128
_ROTATION_TENSORS = 4096


@functools.cache
def _noise() -> Bytes:
    return np.frombuffer(random.Random(0).randbytes(_WINDOWS + _CHUNK), np.uint8)


def _chunks(arrays: Sequence[Bytes], seed: int) -> Iterator[tuple[int, int, Bytes, Bytes]]:
    """Yields each chunk's tensor number, offset and memory, and what it should hold."""
    windows = itertools.count(seed, _WINDOW_STEP)
    for index, array in enumerate(arrays):
        for offset in range(0, array.size, _CHUNK):
            chunk = array[offset : offset + _CHUNK]
            window = next(windows) % _WINDOWS
            yield index, offset, chunk, _noise()[window : window + chunk.size]


def fill(arrays: Sequence[Bytes], seed: int) -> None:
    for _, _, chunk, expected in _chunks(arrays, seed):
        chunk[:] = expected


def check(arrays: Sequence[Bytes], case: Case, seed: int) -> None:
    """Raises unless `arrays` is exactly what `fill` makes of `case` and `seed`."""
    if len(arrays) != case.count or any(
        array.shape != (case.size,) or array.dtype != np.uint8 for array in arrays
    ):
        raise CommandError(f"wrong result: not the shape of {case}")
    for index, offset, chunk, expected in _chunks(arrays, seed):
        if not np.array_equal(chunk, expected):
            first = offset + int(np.argmax(chunk != expected))
            raise CommandError(f"wrong result: tensor {index} differs at byte {first}")


def pack(tensors: list[T]) -> T | list[T]:
    """The value that is sent: a lone tensor, or a list of several."""
    return tensors[0] if len(tensors) == 1 else tensors


def unpack(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def rotation_length(case: Case) -> int:
    fit = min(_ROTATION_BYTES // case.nbytes, _ROTATION_TENSORS // case.count, _ROTATION_VALUES)
    return max(fit, 1)


class Rotation(Generic[T]):
    """Source buffers that are used in turn, and hold new contents each time."""

    def __init__(
        self, case: Case, allocate: Callable[[int], T], view: Callable[[T], Bytes]
    ) -> None:
        self.buffers = [
            [allocate(case.size) for _ in range(case.count)] for _ in range(rotation_length(case))
        ]
        self._view = view
        self._new_seeds = itertools.count(random.randrange(_WINDOWS))
        self._seeds: dict[int, int] = {}
        self._turns = itertools.cycle(range(len(self.buffers)))
        self.refill()

    def take(self) -> tuple[list[T], int]:
        """The next buffer, and the seed that `check` needs. None is given twice with no refill."""
        turn = next(self._turns)
        return self.buffers[turn], self._seeds.pop(turn)

    def refill(self) -> None:
        """Gives new contents to every buffer that was taken."""
        for turn, tensors in enumerate(self.buffers):
            if turn not in self._seeds:
                self._seeds[turn] = next(self._new_seeds)
                fill([self._view(tensor) for tensor in tensors], self._seeds[turn])


def array_rotation(case: Case) -> Rotation[Bytes]:
    return Rotation(case, lambda size: np.empty(size, np.uint8), lambda array: array)
