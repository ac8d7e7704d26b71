"""The store's targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._results import Result, Timing
from tensorway_bench._harness._targets import Ceiling, Speed, Target, Verdict
from tensorway_bench._suites._store import _names as names
from tensorway_bench._suites._sync._targets import Beside


@dataclass(frozen=True)
class Spread:
    """On one host, the slowest of some timings takes at most `goal` times the fastest, a byte."""

    title: str
    work: str
    timings: tuple[tuple[str, Case], ...]
    """Each one's peer and case."""
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        found = {
            (result.peer, result.case): result.p50 / result.case.nbytes
            for result in results
            if isinstance(result, Timing)
            and (result.hosts, result.work, result.state) == (1, self.work, "warm")
        }
        times = [found[timing] for timing in self.timings if timing in found]
        missing = tuple(
            f"{peer} {case}" for peer, case in self.timings if (peer, case) not in found
        )
        measured = max(times) / min(times) if len(times) > 1 else None
        holds = None if measured is None else measured <= self.goal
        if holds and missing:
            holds = None
        work, measure = f"1 host, {self.title}", "slowest vs fastest, a byte"
        return Verdict(work, measure, "ratio", False, self.goal, measured, holds, missing)


def layout_name(fields: int, ragged: bool) -> str:
    return f"{fields} {'ragged' if ragged else 'dense'}"


LAYOUTS = tuple((fields, ragged) for ragged in (False, True) for fields in (1, 8, 32))

_SMALL = Case.parse("2048x32KiB")
_GROWING = cases("2048x512KiB", "2048x4MiB", "2048x8MiB")
_LARGE = _GROWING[0]

TARGETS: tuple[Target, ...] = (
    Speed(1, _LARGE, "tensorway", names.RIVALS, 8, work=names.GET),
    Speed(1, _SMALL, "tensorway", names.RIVALS, 2.5, work=names.GET),
    Speed(1, _LARGE, "tensorway", names.RIVALS, 2, work=names.PUT),
    Speed(2, _LARGE, "tensorway", names.RIVALS, 2.5, work=names.GET),
    Speed(1, _LARGE, "rdt", ("nixl",), 6, work=names.REFS),
    Spread(
        "256 MiB as 1, 8 or 32 fields, dense or ragged",
        names.FIELDS_GET,
        tuple((layout_name(*layout), names.FIELDS_CASE) for layout in LAYOUTS),
        1.25,
    ),
    Spread(
        f"{names.GET}, 1 to 8 GiB", names.GET, tuple(("tensorway", c) for c in _GROWING[:2]), 1.25
    ),
    Spread("tw.get, 1 to 16 GiB", names.PLAIN, tuple(("get", c) for c in _GROWING), 1.25),
    Beside(names.ONE_KEY, names.MANY_UNITS, names.FEW_UNITS, 1.2, as_time=True),
    Beside(names.BESIDE_FROZEN, names.FROZEN, names.HEALTHY, 1.05, as_time=True),
    Beside(names.SPILLED, "spill", "disk", 0.7),
    Beside(names.PUT, "tensorway", "iperf3", 0.85),
    Ceiling(names.EXTRA, "bytes", 128 * MIB),
    Ceiling(names.FAULTS, "count", 0),
)
