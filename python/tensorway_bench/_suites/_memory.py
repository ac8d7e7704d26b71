"""What transfers cost besides time: memory, descriptors, and CPU when there are none."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tensorway.cli._common.units import GIB, KIB, MIB
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._endpoints import COPIES, Reader, Source, transfer
from tensorway_bench._harness._hosts import Link, host_count, start_reader, start_source
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Reading, Result, hosts_in_words
from tensorway_bench._harness._sampling import errors_naming, runs_per_turn
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Ceiling, Verdict
from tensorway_bench._harness._usage import idle_cores, usage

_EXTRA = "extra memory"
_READERS = 4
_SHARED = f"memory with {_READERS} readers / value"
_IDLE = "idle CPU"
_SMALL = Case(KIB)
_TRANSFERS = 100_000
_QUICK_TRANSFERS = 2_000
# Enough to fill the pools and the list of recent transfers, which grow only until then.
_WARM_UP_TRANSFERS = 2_000
# More than one, so that memory which is not reused shows.
_PEAK_TRANSFERS = 3
_SETTLE_SECONDS = 0.2


def _growth(of: str, transfers: int) -> str:
    return f"{of} growth over {transfers:,} transfers"


def _run(plan: Plan) -> Iterator[Result]:
    transfers = _QUICK_TRANSFERS if plan.quick else _TRANSFERS
    for link in plan.layouts:
        for peer in plan.peers:
            where = f"{hosts_in_words(host_count(link))}, {peer}"
            for case in plan.cases:
                plan.say(f"{where}, {case}")
                yield _extra_memory(link, case, peer)
                if link is None:
                    yield _with_readers(case, peer)
            plan.say(f"{where}, {transfers:,} transfers")
            yield from _endurance(link, peer, transfers, idle_seconds=0.5 if plan.quick else 3)


@contextmanager
def _new_pair(
    link: Link | None, case: Case, peer: str
) -> Iterator[tuple[Process[Source], Process[Reader]]]:
    with (
        errors_naming(peer, case),
        start_source(link, partial(Source, case)) as source,
        start_reader(link, partial(Reader, case)) as reader,
    ):
        yield source, reader


def _extra_memory(link: Link | None, case: Case, peer: str) -> Reading:
    """Each side's peak, above what it held before it first used Tensorway."""
    with _new_pair(link, case, peer) as (source, reader):
        source_before, reader_before = source.call(usage), reader.call(usage)
        for _ in range(_PEAK_TRANSFERS):
            reader.call(Reader.keep, *source.call(Source.offer, 1, peer))
            source_after, reader_after = source.call(usage), reader.call(usage)
            reader.call(Reader.drop)
            source.call(Source.withdraw)
        own_copy = case.nbytes - reader.call(Reader.mapped)
    copy = case.nbytes if COPIES[peer] else 0
    # A reader on the same host maps the source's copy, and the kernel counts it for both.
    mapped_copy = min(copy, reader_after.shared)
    return Reading(
        host_count(link),
        case,
        peer,
        _EXTRA,
        "bytes",
        source=source_after.peak - source_before.held - copy,
        reader=reader_after.peak - reader_before.held - own_copy - mapped_copy,
    )


def _with_readers(case: Case, peer: str) -> Reading:
    """What the source holds for one value, and what all of its readers hold besides."""
    with errors_naming(peer, case), ExitStack() as stack:
        source = stack.enter_context(start_source(None, partial(Source, case)))
        make = partial(Reader, case)
        readers = [stack.enter_context(start_reader(None, make)) for _ in range(_READERS)]

        def held() -> tuple[int, int]:
            """The source's files count once, for the source."""
            theirs = [reader.call(usage) for reader in readers]
            return source.call(usage).held, sum(each.held - each.shared for each in theirs)

        before = held()
        (offer,) = source.call(Source.offer, 1, peer)
        for reader in readers:
            reader.call(Reader.keep, offer)
        grown = [(now - then) / case.nbytes for now, then in zip(held(), before, strict=True)]
    return Reading(1, case, peer, _SHARED, "ratio", *grown)


@dataclass(frozen=True)
class _Total:
    """The source and its readers together hold at most `goal` times the value."""

    case: Case
    goal: float

    def judge(self, results: Sequence[Result]) -> Verdict:
        readings = (result for result in results if isinstance(result, Reading))
        ours = (
            r for r in readings if (r.case, r.peer, r.quantity) == (self.case, "tensorway", _SHARED)
        )
        total = next((reading.source + reading.reader for reading in ours), None)
        holds = None if total is None else total <= self.goal
        return Verdict(
            f"1 host, {self.case}, tensorway", _SHARED, "ratio", False, self.goal, total, holds
        )


def _endurance(link: Link | None, peer: str, transfers: int, idle_seconds: float) -> list[Reading]:
    """Many small values are put, got and released; then both sides rest, still connected."""
    with _new_pair(link, _SMALL, peer) as (source, reader):

        def move(count: int) -> None:
            while count:
                count -= len(transfer(source, reader, peer, min(count, runs_per_turn(_SMALL))))

        ends = source, reader
        move(_WARM_UP_TRANSFERS)
        before = [end.call(usage) for end in ends]
        move(transfers)
        pairs = list(zip(before, [end.call(usage) for end in ends], strict=True))

        source.call(Source.offer, 1, peer)  # A live ref must cost nothing either.
        time.sleep(_SETTLE_SECONDS)
        with ThreadPoolExecutor(len(ends)) as threads:
            cores = list(threads.map(lambda end: end.call(idle_cores, idle_seconds), ends))

    reading = partial(Reading, host_count(link), _SMALL, peer)
    return [
        reading(_growth("memory", transfers), "bytes", *(b.held - a.held for a, b in pairs)),
        reading(
            _growth("descriptor", transfers),
            "count",
            *(b.descriptors - a.descriptors for a, b in pairs),
        ),
        reading(_IDLE, "cores", *cores),
    ]


SUITE = Suite(
    name="memory",
    summary="memory beyond the value, growth over many transfers, and CPU when idle",
    peers=tuple(COPIES),
    sizes=cases("1GiB", "2048x32KiB"),
    quick_sizes=cases("16MiB"),
    targets=(
        Ceiling(_EXTRA, "bytes", 64 * MIB),
        _Total(Case(GIB), 1.1),
        # About 10 bytes a transfer: below the smallest allocation, so that any leak shows.
        Ceiling(_growth("memory", _TRANSFERS), "bytes", MIB),
        Ceiling(_growth("descriptor", _TRANSFERS), "count", 0),
        # The sleep that measures it costs a little itself.
        Ceiling(_IDLE, "cores", 0.001),
    ),
    run=_run,
)
