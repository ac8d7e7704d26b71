"""The figures that Tensorway is held to, and how results are judged against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorway_bench._harness._case import Case
from tensorway_bench._harness._results import Reading, Result, State, Timing, Unit, hosts_in_words


@dataclass(frozen=True)
class Verdict:
    """`holds` is None when the run cannot tell, and `missing` then names what it lacks."""

    work: str
    measure: str
    unit: Unit
    at_least: bool
    goal: float
    measured: float | None
    holds: bool | None
    missing: tuple[str, ...] = ()


class Target(Protocol):
    def judge(self, results: Sequence[Result]) -> Verdict: ...


@dataclass(frozen=True)
class Speed:
    """`peer` is at least `goal` times as fast as the fastest of `rivals`, by their medians.

    With `as_time`, it takes at most `goal` times as long.
    """

    hosts: int
    case: Case
    peer: str
    rivals: tuple[str, ...]
    goal: float
    state: State = "warm"
    as_time: bool = False
    work: str = ""
    rival_state: State | None = None
    """By default the rivals' state is `state` too."""

    def judge(self, results: Sequence[Result]) -> Verdict:
        states = dict.fromkeys(self.rivals, self.rival_state or self.state) | {
            self.peer: self.state
        }
        medians = {
            result.peer: result.p50
            for result in results
            if isinstance(result, Timing)
            and (result.hosts, result.case, result.state)
            == (self.hosts, self.case, states.get(result.peer))
            and result.work == self.work
        }
        missing = tuple(peer for peer in (self.peer, *self.rivals) if peer not in medians)
        best = min((medians[rival] for rival in self.rivals if rival in medians), default=None)
        measured = holds = None
        if best is not None and self.peer in medians:
            ours = medians[self.peer]
            measured = ours / best if self.as_time else best / ours
            holds = measured <= self.goal if self.as_time else measured >= self.goal
            if holds and missing:
                holds = None  # The rival that did not run might have been the fastest.
        words = (hosts_in_words(self.hosts), self.work, str(self.case), self.peer, self.state)
        work = ", ".join(filter(None, words))
        measure = f"{'time' if self.as_time else 'speed'} vs {', '.join(self.rivals)}"
        measure += f", {self.rival_state}" if self.rival_state else ""
        return Verdict(
            work, measure, "ratio", not self.as_time, self.goal, measured, holds, missing
        )


@dataclass(frozen=True)
class Ceiling:
    """No reading of `quantity` is above `goal`, on either side of any case."""

    quantity: str
    unit: Unit
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        worst = max(
            (
                max(result.source, result.reader)
                for result in results
                if isinstance(result, Reading) and result.quantity == self.quantity
            ),
            default=None,
        )
        holds = None if worst is None else worst <= self.goal
        return Verdict(
            "worst case, a side", self.quantity, self.unit, False, self.goal, worst, holds
        )
