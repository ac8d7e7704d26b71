"""A hop from one Ray actor to another, over Tensorway and each of Ray's own ways."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._results import Result, Timing
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed, Verdict
from tensorway_bench._suites._ray._peers import FAN_OUT, PEERS, WRITE

_SMALL, _LARGE, _MANY = cases("1KiB", "256MiB", "2048x32KiB")
_DIRECT = ("gloo", "nixl")
_ZERO_COPY = ("zero_copy_store",)


@dataclass(frozen=True)
class _Steadiness:
    """On one host, our slowest warm hop takes at most `goal` times as long as our fastest."""

    case: Case
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        wanted = (1, self.case, "tensorway", "warm", "")
        timings = (result for result in results if isinstance(result, Timing))
        ours = (t.seconds for t in timings if (t.hosts, t.case, t.peer, t.state, t.work) == wanted)
        ratio = next((max(seconds) / min(seconds) for seconds in ours), None)
        holds = None if ratio is None else ratio <= self.goal
        work = f"1 host, {self.case}, tensorway, warm"
        return Verdict(work, "slowest vs fastest run", "ratio", False, self.goal, ratio, holds)


def _run(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._ray import _hops

    return _hops.run(plan)


SUITE = Suite(
    name="ray",
    summary="one actor's return value as another's argument, timed on the driver",
    peers=(*PEERS, "memcpy"),
    sizes=cases("1KiB", "1MiB", "16MiB", "256MiB", "64x1MiB", "2048x32KiB"),
    quick_sizes=cases("1KiB", "16MiB", "64x32KiB"),
    targets=(
        Speed(1, _LARGE, "tensorway", _DIRECT, 8),
        Speed(1, _LARGE, "tensorway", _ZERO_COPY, 1.1),
        Speed(1, _LARGE, "tensorway", _ZERO_COPY, 1.1, work=FAN_OUT.name),
        Speed(1, _LARGE, "tensorway", ("tensorway_copy",), 1.15, as_time=True, work=WRITE.name),
        _Steadiness(_LARGE, 1.5),
        Speed(1, _MANY, "tensorway", _DIRECT, 6),
        Speed(1, _MANY, "tensorway", _ZERO_COPY, 2.5),
        Speed(1, _SMALL, "tensorway", ("gloo",), 1),
        Speed(2, _LARGE, "tensorway", _DIRECT + _ZERO_COPY, 3),
        Speed(2, _MANY, "tensorway", _DIRECT + _ZERO_COPY, 3),
    ),
    run=_run,
    needs=("ray", "torch"),
    synonyms=(),
)
