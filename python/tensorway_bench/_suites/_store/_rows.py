"""The rows of a batch: each is its own window on one block of noise, and is checked in full."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorway.cli._common.errors import CommandError
from tensorway_bench._harness._case import Case

_WINDOWS = 1_048_573  # A prime, so that no two rows of a batch are alike.
_STEP = 104_729

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@functools.lru_cache(maxsize=1)
def _noise(longest: int) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(0).bytes(_WINDOWS + longest), np.uint8)


@dataclass(frozen=True)
class Field:
    """One field of `count` rows, whose mean length is `size`."""

    size: int
    count: int
    seed: int
    ragged: bool = False

    def lengths(self) -> np.ndarray:
        lengths = np.full(self.count, self.size)
        if self.ragged:
            half = self.count // 2
            shifts = np.random.default_rng(self.seed).integers(0, self.size // 2 + 1, half)
            lengths[: 2 * half] += np.stack([shifts, -shifts], 1).ravel()
        return lengths

    def _windows(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        """The address and length of what each of `rows` holds."""
        start, lengths = _noise(2 * self.size).ctypes.data, self.lengths().tolist()
        return [(start + (self.seed + row * _STEP) % _WINDOWS, lengths[row]) for row in rows]

    def fill(self, memory: torch.Tensor, rows: Sequence[int]) -> Any:
        """The batch of `rows`, at the start of `memory`."""
        windows = self._windows(rows)
        offsets = np.cumsum([0, *(length for _, length in windows)])
        for (address, length), offset in zip(windows, offsets.tolist(), strict=False):
            ctypes.memmove(memory.data_ptr() + offset, address, length)
        values = memory[: offsets[-1]]
        if self.ragged:
            return torch.nested.nested_tensor_from_jagged(values, torch.from_numpy(offsets))
        return values.view(len(rows), self.size)

    def check(self, got: Any, rows: Sequence[int]) -> None:
        """`got` is a jagged tensor or a list of tensors."""
        if isinstance(got, torch.Tensor):
            start, offsets = got.values().data_ptr(), got.offsets().numpy()  # type: ignore[attr-defined]
            places = list(zip((start + offsets).tolist(), np.diff(offsets).tolist(), strict=False))
        else:
            places = [(row.data_ptr(), row.nbytes) for row in got]
        if len(places) != len(rows):
            raise CommandError(f"wrong result: {len(places)} rows, not {len(rows)}")
        for row, place, (address, length) in zip(rows, places, self._windows(rows), strict=True):
            if place[1] != length or _memcmp(place[0], address, length):
                raise CommandError(f"wrong result: row {row} differs")


def order(case: Case, distinct: int, run: int) -> list[int]:
    """The rows that a get asks for. They shift, so that the last result's bytes would be wrong."""
    return [(row + run) % distinct for row in range(case.count)]


def keys(rows: Sequence[int]) -> list[str]:
    return [f"sample {row}" for row in rows]
