"""The limit on one host: the C library's `memcpy`, over the value's bytes as one block."""

import ctypes
import itertools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._payload import Bytes, array_rotation, check
from tensorway_bench._harness._results import State
from tensorway_bench._harness._sampling import Contender, runs_per_turn

_HUGE_PAGE = 2 * MIB
# Waking a Python thread costs about as much as copying this, so smaller shares are not split off.
_LEAST_SHARE = 2 * MIB


class Memcpy:
    """Warm copies land in memory that was written before, and cold ones in fresh huge pages."""

    def __init__(self, case: Case, helpers: ThreadPoolExecutor) -> None:
        self._case = Case(case.nbytes)
        self._sources = array_rotation(self._case)
        self._warm = _huge_pages(case.nbytes)
        self._helpers = helpers

    def contender(self, peer: str, state: State, threads: int) -> Contender:
        threads = max(1, min(threads, self._case.nbytes // _LEAST_SHARE))
        note = "1 thread" if threads == 1 else f"{threads} threads"
        if state == "cold":
            note += ", fresh huge pages"
        return Contender(peer, state, partial(self._turn, state, threads), lambda: note)

    def _turn(self, state: State, threads: int) -> list[float]:
        if state == "cold":
            seconds = [self._copy(_huge_pages(self._case.nbytes), threads)]
        else:
            seconds = [self._copy(self._warm, threads) for _ in range(runs_per_turn(self._case))]
        self._sources.refill()
        return seconds

    def _copy(self, target: Bytes, threads: int) -> float:
        (source,), seed = self._sources.take()
        cuts = [source.size * i // threads // mmap.PAGESIZE * mmap.PAGESIZE for i in range(threads)]
        own, *others = [
            (target.ctypes.data + begin, source.ctypes.data + begin, end - begin)
            for begin, end in itertools.pairwise([*cuts, source.size])
        ]
        start = time.perf_counter()
        copies = [self._helpers.submit(ctypes.memmove, *share) for share in others]
        ctypes.memmove(*own)
        for copy in copies:
            copy.result()
        seconds = time.perf_counter() - start
        check([target], self._case, seed)
        return seconds


def _huge_pages(nbytes: int) -> Bytes:
    """Untouched memory, which the kernel backs with huge pages if it has them."""
    mapping = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel without them; Tensorway's pool has none there either.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    skip = -memory.ctypes.data % _HUGE_PAGE
    return memory[skip : skip + nbytes]
