"""What a store's size and a frozen unit cost a small get, and how fast spilled values are read."""

import dataclasses
import functools
import mmap
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import tensorway as tw
from tensorway import _native
from tensorway._runtime import process
from tensorway._store.store import wrap
from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import KIB, MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._store import _names as names

_KEYS = [f"sample {n}" for n in range(256)]
_SMALL = Case(KIB, 1)
# The seconds between pings of a store whose frozen unit is to stay a member.
_NEVER = 3600
_PIECE = 8 * MIB


class _Unit:
    def start(self, capacity: int, spill: str | None = None) -> tuple[tw.Store, int]:
        return tw.Store(capacity, spill=spill), os.getpid()


def run(plan: Plan) -> Iterator[Result]:
    if "units" in plan.peers:
        yield from _small_gets(plan)
    if "spill" in plan.peers:
        yield from _spilled_reads(plan)


def _joined(stack: ExitStack, count: int, tick: float | None = None) -> tuple[tw.Store, list[int]]:
    """A store with each unit in a process of its own, and those processes' ids."""
    units = [stack.enter_context(Process(_Unit)).call(_Unit.start, 16 * MIB) for _ in range(count)]
    authority = _native.Authority(process.node(), 2, tick)
    authority.add(process.node(), [unit._native for unit, _ in units], None)
    native = authority.store()
    assert native is not None
    store = stack.enter_context(wrap(native))
    for mark, key in enumerate(_KEYS):
        store.put({key: np.full(_SMALL.size, mark, np.uint8)})
    return store, [pid for _, pid in units]


def _get_each(store: tw.Store, keys: list[str], timeout: float | None = None) -> list[float]:
    seconds = []
    for key in keys:
        start = time.perf_counter()
        value = store.get(key, timeout=timeout)
        seconds.append(time.perf_counter() - start)
        if (value != _KEYS.index(key)).any():
            raise CommandError(f"wrong result for {key}")
    return seconds


def _small_gets(plan: Plan) -> Iterator[Result]:
    plan.say(f"1 host, {names.ONE_KEY}")
    with ExitStack() as stack:
        sizes = {names.FEW_UNITS: 2, names.MANY_UNITS: 4 if plan.quick else 64}
        stores = {name: _joined(stack, count)[0] for name, count in sizes.items()}
        contenders = [
            Contender(name, "warm", functools.partial(_get_each, store, _KEYS), moves_value=False)
            for name, store in stores.items()
        ]
        for timing in take_turns(1, _SMALL, contenders, plan.repeats):
            yield dataclasses.replace(timing, work=names.ONE_KEY)
    with ExitStack() as stack:
        store, (*_, pid) = _joined(stack, 8, _NEVER)
        stack.callback(os.kill, pid, signal.SIGCONT)
        os.kill(pid, signal.SIGSTOP)
        others = []
        for key in _KEYS[: 8 if plan.quick else 64]:
            with suppress(tw.DeadlineError):
                others += [key] * len(_get_each(store, [key], 0.1))

        def turn(state: signal.Signals) -> list[float]:
            os.kill(pid, state)
            return _get_each(store, others)

        states = {names.HEALTHY: signal.SIGCONT, names.FROZEN: signal.SIGSTOP}
        contenders = [
            Contender(name, "warm", functools.partial(turn, state), moves_value=False)
            for name, state in states.items()
        ]
        for timing in take_turns(1, _SMALL, contenders, plan.repeats):
            yield dataclasses.replace(timing, work=names.BESIDE_FROZEN)


def _spilled_reads(plan: Plan) -> Iterator[Result]:
    """Both read what is on disk and not in the page cache. `TMPDIR` chooses the disk."""
    plan.say(f"1 host, {names.SPILLED}")
    held = 2 if plan.quick else 32
    # The last values stay in memory, so only the first four fifths are read.
    case, noise = Case(_PIECE, 4 * held), np.frombuffer(os.urandom(_PIECE), np.uint8)
    keys, out = list(map(str, range(5 * held))), np.zeros((held, _PIECE), np.uint8)
    with tempfile.TemporaryDirectory() as folder, Process(_Unit) as unit:
        store, pid = unit.call(_Unit.start, held * _PIECE, folder)
        with (plain := Path(folder, "plain")).open("wb") as file:
            for mark, key in enumerate(keys):
                store.put({key: noise ^ mark})
                file.write(noise.data if mark < case.count else b"")
            file.flush()
            os.fsync(file.fileno())
        (spilled,) = (it for it in Path(f"/proc/{pid}/fd").iterdir() if folder in os.readlink(it))

        def from_store() -> list[float]:
            _drop_cache(spilled)
            seconds = 0.0
            for first in range(0, case.count, held):
                start = time.perf_counter()
                store.get(keys[first : first + held], out=out)
                seconds += time.perf_counter() - start
                if not all(
                    np.array_equal(row, noise ^ mark) for mark, row in enumerate(out, first)
                ):
                    raise CommandError("wrong result")
            return [seconds]

        def from_file() -> list[float]:
            return [min(_read(plain, direct, 4 if direct else 1) for direct in (False, True))]

        turns = {"spill": from_store, "disk": from_file}
        contenders = [Contender(name, "warm", turn, warm_ups=1) for name, turn in turns.items()]
        for timing in take_turns(1, case, contenders, plan.repeats):
            yield dataclasses.replace(timing, work=names.SPILLED)


def _drop_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(path: Path, direct: bool, threads: int) -> float:
    """The seconds that reading a file takes, through the page cache or past it."""
    _drop_cache(path)
    try:
        descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    except OSError:  # The file system has no direct reads.
        return float("inf")
    buffers = [mmap.mmap(-1, _PIECE) for _ in range(threads)]
    for buffer in buffers:
        buffer.write(bytes(_PIECE))

    def read(thread: int) -> None:
        for offset in range(thread * _PIECE, path.stat().st_size, threads * _PIECE):
            os.preadv(descriptor, [buffers[thread]], offset)

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(read, range(threads)))
        seconds = time.perf_counter() - start
    os.close(descriptor)
    return seconds
