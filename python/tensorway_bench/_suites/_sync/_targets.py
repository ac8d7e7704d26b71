"""Targets that hold whatever the size of the value."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorway_bench._harness._results import Result, Timing
from tensorway_bench._harness._targets import Verdict


def _timings(results: Sequence[Result], work: str) -> list[Timing]:
    return [result for result in results if isinstance(result, Timing) and result.work == work]


@dataclass(frozen=True)
class Beside:
    """In `work`, `peer` is at least `goal` times as fast as `rival`. None is every other.

    With `as_time`, it takes at most `goal` times as long.
    """

    work: str
    peer: str | None
    rival: str
    goal: float
    as_time: bool = False

    def judge(self, results: Sequence[Result]) -> Verdict:
        timings = _timings(results, self.work)
        rivals = {(t.hosts, t.case): t.p50 for t in timings if t.peer == self.rival}
        ratios = [
            t.p50 / rivals[t.hosts, t.case]
            for t in timings
            if t.peer != self.rival and self.peer in (None, t.peer) and (t.hosts, t.case) in rivals
        ]
        measured = holds = None
        if ratios:
            measured = max(ratios) if self.as_time else 1 / max(ratios)
            holds = measured <= self.goal if self.as_time else measured >= self.goal
        work = f"{self.work}, {self.peer or 'the slowest'}"
        measure = f"{'time' if self.as_time else 'speed'} vs {self.rival}"
        return Verdict(work, measure, "ratio", not self.as_time, self.goal, measured, holds)


@dataclass(frozen=True)
class Within:
    """No median in `work` is above `goal` seconds."""

    work: str
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        worst = max((timing.p50 for timing in _timings(results, self.work)), default=None)
        holds = None if worst is None else worst <= self.goal
        return Verdict(
            f"{self.work}, the slowest", "time", "seconds", False, self.goal, worst, holds
        )
