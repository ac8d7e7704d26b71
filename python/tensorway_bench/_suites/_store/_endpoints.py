"""What every writer and reader of the suite does, and how a series of gets is timed."""

import ctypes
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import tensorway as tw
from tensorway.cli._common.units import GIB, KIB, MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._results import Reading, Result, Timing
from tensorway_bench._suites._store._names import LARGEST_COMPARED
from tensorway_bench._suites._store._rows import Field, order

Call = Callable[..., Any]
"""Calls a method of an `End`, by name, in the process that has it."""

_PIECE = 256 * MIB
_SPARE = 2 * GIB
_MOST_LARGE_REPEATS = 3


def kernel_counts(path: str = "/proc/self/status") -> dict[str, int]:
    lines = map(str.split, Path(path).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * KIB for words in lines if words[-1] == "kB"}


def touch(got: Any) -> None:
    """Reads a byte of every page, so that a peer which only maps the value pays for that.

    `got` is a jagged tensor or a list of tensors.
    """
    for tensor in [got.values()] if isinstance(got, torch.Tensor) else got:
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())[:: mmap.PAGESIZE]


class End:
    def __init__(self) -> None:
        # torch imports its compiler for the first jagged tensor, which takes seconds and 80 MiB.
        torch.nested.as_nested_tensor([torch.zeros(1)], layout=torch.jagged)
        self._source = torch.empty(0, dtype=torch.uint8)

    def source(self, nbytes: int) -> torch.Tensor:
        """Warm memory to write a batch in."""
        if len(self._source) < nbytes:
            self._source = torch.empty(nbytes, dtype=torch.uint8)
        return self._source

    def pieces(self, field: Field) -> Iterator[tuple[range, torch.Tensor]]:
        """The field's rows, a few at a time, so that the writer need not hold them all."""
        step = max(1, _PIECE // field.size)
        for start in range(0, field.count, step):
            rows = range(start, min(start + step, field.count))
            yield rows, field.fill(self.source(len(rows) * field.size), rows)

    def timed(self, get: Callable[[], Any], field: Field, rows: Sequence[int]) -> float:
        start = time.perf_counter()
        touch(got := get())
        seconds = time.perf_counter() - start
        field.check(got, rows)
        return seconds

    def free(self) -> None:
        self._source = torch.empty(0, dtype=torch.uint8)
        tw.trim()

    def note_baseline(self) -> None:
        self._baseline = kernel_counts()

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def growth(self) -> int:
        """The peak of private memory and page tables. A mapped unit's pages are the unit's."""
        now = kernel_counts()
        private = now["VmHWM"] - now["RssShmem"] - now["RssFile"]
        return private + now["VmPTE"] - self._baseline["RssAnon"] - self._baseline["VmPTE"]


def distinct_rows(case: Case, lent: bool) -> int:
    """How many rows the source holds beside the result. A get asks for those again and again."""
    free = kernel_counts("/proc/meminfo")["MemAvailable"] - _SPARE
    few = min(case.count, max(2, LARGEST_COMPARED // case.size))
    if not lent and 2 * case.nbytes < free:
        return case.count
    return few if case.nbytes + few * case.size < free else 0


def series(
    like: Timing, field: Field, ends: tuple[Call, Call], method: str, repeats: int, reading: str
) -> Iterator[Result]:
    """Gets what has been put: once into cold memory, and then `repeats` times."""
    (_, reader), case = ends, like.case
    if case.nbytes > LARGEST_COMPARED:
        repeats = min(repeats, _MOST_LARGE_REPEATS)
    reader("free")
    for end in ends:
        end("note_baseline")
    cold = reader(method, field, order(case, field.count, 0))
    for end in ends:
        end("reset_peak")
    warm = [reader(method, field, order(case, field.count, run + 1)) for run in range(repeats)]
    note = f"{field.count} distinct keys" if field.count < case.count else ""
    note = ", ".join(filter(None, (like.note, note)))
    yield Timing(like.hosts, case, like.peer, "cold", (cold,), note, work=like.work)
    yield Timing(like.hosts, case, like.peer, "warm", tuple(warm), note, work=like.work)
    if reading:
        source, result = (end("growth") for end in ends)
        yield Reading(like.hosts, case, like.peer, reading, "bytes", source, result - case.nbytes)
    reader("free")


def labels(hosts: int, case: Case, peer: str, work: str) -> Timing:
    return Timing(hosts, case, peer, "warm", (), work=work)
