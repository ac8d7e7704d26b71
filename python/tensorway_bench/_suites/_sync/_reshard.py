"""Shards of one layout land in another, beside a plain get of as many bytes."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import tensorway as tw
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Reading, Result
from tensorway_bench._harness._sampling import Contender, errors_naming, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._harness._targets import Ceiling, Target
from tensorway_bench._suites._sync._endpoints import WHOLE, End, Layout
from tensorway_bench._suites._sync._matrices import Axis
from tensorway_bench._suites._sync._targets import Beside

_PLAIN = "plain get"
_WIRE = "bytes on the wire / needed"
_WORKS = {"reshard lent": False, "reshard copied": True}
_AXES: tuple[tuple[Axis, Axis], ...] = ("rows", "rows"), ("rows", "columns"), ("columns", "columns")
_MOST_RANKS = 4

TARGETS: tuple[Target, ...] = (
    Ceiling(_WIRE, "ratio", 1.02),
    *(Beside(work, None, _PLAIN, 0.6) for work in _WORKS),
)

Move = tuple[list[Layout], list[Layout]]

_MOVES: dict[str, Move] = {
    f"{sources} by {held} to {readers} by {wanted}": (
        [(held, rank, sources) for rank in range(sources)],
        [(wanted, rank, readers) for rank in range(readers)],
    )
    for sources, readers in ((2, 4), (4, 3))
    for held, wanted in _AXES
}


def run(plan: Plan) -> Iterator[Result]:
    for case in plan.cases or cases("4x2MiB" if plan.quick else "16x16MiB"):
        with _ranks(case, None) as ranks:
            for work, copy in _WORKS.items():
                plan.say(f"{work}, {case}")
                contenders = [
                    Contender(name, "warm", partial(ranks.turn, move, copy), ranks.path, warm_ups=2)
                    for name, move in ({_PLAIN: ([WHOLE], [WHOLE])} | _MOVES).items()
                ]
                for timing in take_turns(1, case, contenders, plan.repeats):
                    yield dataclasses.replace(timing, work=work)
        plan.say(f"reshard over TCP, {case}")
        with _ranks(case, "tcp") as ranks:
            for name, move in _MOVES.items():
                with errors_naming(name, case):
                    before = ranks.tcp_bytes()
                    ranks.turn(move, copy=False)
                ratios = (b - a for a, b in zip(before, ranks.tcp_bytes(), strict=True))
                yield Reading(1, case, name, _WIRE, "ratio", *(n / case.nbytes for n in ratios))


@dataclasses.dataclass
class _Ranks:
    sources: list[Process[End]]
    readers: list[Process[End]]
    seeds: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def turn(self, move: Move, copy: bool) -> list[float]:
        """The readers go one after another, so that each has the machine as a plain get does."""
        (held, wanted), seed, seconds = move, next(self.seeds), 0.0
        offers = zip(self.sources, held, strict=False)
        refs = [source.call(End.offer, layout, seed, copy) for source, layout in offers]
        with refs[0] if held == [WHOLE] else tw.merge(refs) as ref:
            for reader, layout in zip(self.readers, wanted, strict=False):
                seconds += reader.call(End.read, ref, layout)
                reader.call(End.check, layout, seed)
        return [seconds]

    def path(self) -> str:
        return self.readers[0].call(End.path)

    def tcp_bytes(self) -> list[int]:
        """What the sources, and the readers, have sent and received in all."""
        sides = self.sources, self.readers
        return [sum(sum(end.call(End.tcp_bytes)) for end in side) for side in sides]


@contextmanager
def _ranks(case: Case, transports: str | None) -> Iterator[_Ranks]:
    with ExitStack() as stack:
        make = partial(End, case, transports)
        ends = [stack.enter_context(Process(make)) for _ in range(2 * _MOST_RANKS)]
        yield _Ranks(ends[:_MOST_RANKS], ends[_MOST_RANKS:])
