"""What a suite can find: a timing, a reading of some resource, or a peer that cannot run."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from tensorway_bench._harness._case import Case

State = Literal["warm", "cold"]
Unit = Literal["bytes", "count", "cores", "ratio", "seconds"]


@dataclass(frozen=True)
class Timing:
    hosts: int
    case: Case
    peer: str
    state: State
    seconds: tuple[float, ...]
    note: str = ""
    moves_value: bool = True
    work: str = ""
    """What was done with the value, in a suite that does more than one thing."""
    bus_factor: float | None = None

    @property
    def p50(self) -> float:
        return statistics.median(self.seconds)

    @property
    def p99(self) -> float:
        """By nearest rank, so it is the slowest run unless there are 100 or more."""
        return sorted(self.seconds)[math.ceil(0.99 * len(self.seconds)) - 1]

    @property
    def bytes_per_second(self) -> float | None:
        return self.case.nbytes / self.p50 if self.moves_value else None

    @property
    def bus_bytes_per_second(self) -> float | None:
        """For a collective, the rate on its busiest link."""
        return self.bus_factor and self.bus_factor * self.case.nbytes / self.p50


@dataclass(frozen=True)
class Reading:
    """One quantity, at both ends of a transfer."""

    hosts: int
    case: Case
    peer: str
    quantity: str
    unit: Unit
    source: float
    reader: float


def heading(suite: str, result: Timing | Reading) -> str:
    """What a table or a plot that holds `result` is called."""
    work = result.work if isinstance(result, Timing) else ""
    return ", ".join(filter(None, (suite, hosts_in_words(result.hosts), work)))


def hosts_in_words(hosts: int) -> str:
    return "1 host" if hosts == 1 else f"{hosts} hosts"


@dataclass(frozen=True)
class Skipped:
    peer: str
    reason: str


Result = Timing | Reading | Skipped
