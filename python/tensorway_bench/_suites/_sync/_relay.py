"""One source, and a reader on each other host that passes on what it has."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Reading, Result, Skipped
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._harness._targets import Ceiling, Target
from tensorway_bench._suites._sync._endpoints import WHOLE, End
from tensorway_bench._suites._sync._targets import Beside

_WORK, _ALONE, _RELAYED = "fan-out", "one reader", "all readers"
_SENT = "most bytes sent / value"

TARGETS: tuple[Target, ...] = (
    Beside(_WORK, _RELAYED, _ALONE, 1.5, as_time=True),
    Ceiling(_SENT, "ratio", 1.5),
)


def run(plan: Plan) -> Iterator[Result]:
    counts = [count for count in plan.host_counts if count > 2]
    if not counts:
        yield Skipped("relay", "needs three hosts or more; give --remote for each")
    for count in counts:
        for case in plan.cases or cases("4x4MiB" if plan.quick else "8x16MiB"):
            plan.say(f"fan-out to {count - 1} hosts, {case}")
            yield from _run_case(plan, count, case)


def _run_case(plan: Plan, count: int, case: Case) -> Iterator[Result]:
    seeds, most = itertools.count(), [0] * count
    with ExitStack() as stack:
        ends = [stack.enter_context(host.start(partial(End, case))) for host in plan.hosts[:count]]
        threads = stack.enter_context(ThreadPoolExecutor(count))

        def sent() -> list[int]:
            return [end.call(End.tcp_bytes)[0] for end in ends]

        def turn(readers: list[Process[End]]) -> list[float]:
            """From telling the first reader until hearing from the last."""
            seed, before, relay = next(seeds), sent(), len(readers) > 1
            with ends[0].call(End.offer, WHOLE, seed, True) as ref:
                start = time.perf_counter()
                list(threads.map(lambda end: end.call(End.read, ref, WHOLE, relay), readers))
                seconds = time.perf_counter() - start
            most[:] = [max(n, b - a) for n, a, b in zip(most, before, sent(), strict=True)]
            list(threads.map(lambda end: end.call(End.check, WHOLE, seed), readers))
            return [seconds]

        path = partial(ends[1].call, End.path)
        contenders = [
            Contender(name, "warm", partial(turn, readers), path, warm_ups=1)
            for name, readers in {_ALONE: ends[1:2], _RELAYED: ends[1:]}.items()
        ]
        for timing in take_turns(count, case, contenders, plan.repeats):
            yield dataclasses.replace(timing, work=_WORK)
        if ends[1].call(End.path).startswith("tcp"):
            source, *readers = (nbytes / case.nbytes for nbytes in most)
            yield Reading(count, case, _RELAYED, _SENT, "ratio", source, max(readers))
        else:
            yield Skipped("relay's count of bytes", "the kernel counts them only over TCP")
