"""Targets that only collectives have."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tensorway_bench._harness._case import Case
from tensorway_bench._harness._results import Result, Timing, hosts_in_words
from tensorway_bench._harness._targets import Verdict
from tensorway_bench._suites._collectives._rank import calls_per_turn


def work_name(operation: str, ranks: int) -> str:
    return f"{operation} on {ranks} ranks"


def _timings(results: Sequence[Result], hosts: int, peer: str) -> dict[tuple[str, Case], Timing]:
    return {
        (result.work, result.case): result
        for result in results
        if isinstance(result, Timing) and (result.hosts, result.peer) == (hosts, peer)
    }


@dataclass(frozen=True)
class NeverSlower:
    """`peer` is as fast as `rival` in every case that was run, of `works` or else of any."""

    hosts: int
    peer: str
    rival: str
    works: tuple[str, ...] = ()

    def judge(self, results: Sequence[Result]) -> Verdict:
        ours, theirs = (_timings(results, self.hosts, peer) for peer in (self.peer, self.rival))
        ratios = [
            (theirs[key].p50 / ours[key].p50, f"{key[0]}, {key[1]}")
            for key in ours
            if key in theirs and (key[0] in self.works or not self.works)
        ]
        worst, which = min(ratios) if ratios else (None, "")
        work = f"{hosts_in_words(self.hosts)}, {self.peer}, worst of {len(ratios)} cases"
        work += which and f": {which}"
        holds = None if worst is None else worst >= 1
        return Verdict(work, f"speed vs {self.rival}", "ratio", True, 1, worst, holds)


@dataclass(frozen=True)
class Overhead:
    """On one host, `peer` takes at most `goal` seconds longer than `baseline`."""

    work: str
    case: Case
    peer: str
    baseline: str
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        key = self.work, self.case
        ours, base = (_timings(results, 1, peer).get(key) for peer in (self.peer, self.baseline))
        extra = ours.p50 - base.p50 if ours and base else None
        work = f"{hosts_in_words(1)}, {self.work}, {self.case}, {self.peer}"
        holds = None if extra is None else extra <= self.goal
        return Verdict(
            work, f"time beyond {self.baseline}", "seconds", False, self.goal, extra, holds
        )


@dataclass(frozen=True)
class Steady:
    """On one host, the median of no turn of `peer` is over `goal` times that of its best."""

    peer: str
    works: tuple[str, ...]
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        spreads = []
        for (work, case), timing in _timings(results, 1, self.peer).items():
            seconds, calls = timing.seconds, calls_per_turn(case.nbytes)
            turns = [
                statistics.median(seconds[at : at + calls]) for at in range(0, len(seconds), calls)
            ]
            if work in self.works and len(turns) > 1:
                spreads.append((max(turns) / min(turns), f": {work}, {case}"))
        worst, which = max(spreads) if spreads else (None, "")
        work = f"{hosts_in_words(1)}, {self.peer}, worst of {len(spreads)} cases{which}"
        holds = None if worst is None else worst <= self.goal
        return Verdict(work, "slowest turn vs fastest", "ratio", False, self.goal, worst, holds)


@dataclass(frozen=True)
class BusShare:
    """With one rank a host, the bus bandwidth is at least `goal` of iperf3's rate."""

    hosts: int
    operation: str
    case: Case
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        name = work_name(self.operation, self.hosts)
        ours = _timings(results, self.hosts, "tensorway").get((name, self.case))
        link = next(iter(_timings(results, self.hosts, "iperf3").values()), None)
        share = None
        if ours and link and ours.bus_bytes_per_second and link.bytes_per_second:
            share = ours.bus_bytes_per_second / link.bytes_per_second
        work = f"{hosts_in_words(self.hosts)}, {name}, {self.case}, tensorway"
        holds = None if share is None else share >= self.goal
        return Verdict(work, "bus bandwidth vs iperf3", "ratio", True, self.goal, share, holds)
