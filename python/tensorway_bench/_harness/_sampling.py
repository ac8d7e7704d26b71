"""Times contenders in turns, so that a machine whose speed drifts treats them alike."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._payload import rotation_length
from tensorway_bench._harness._results import State, Timing


@dataclass(frozen=True)
class Contender:
    """`turn` moves the value once or more, checks it, and returns each run's seconds."""

    peer: str
    state: State
    turn: Callable[[], list[float]]
    note: Callable[[], str] = str
    warm_ups: int = 3
    moves_value: bool = True


def runs_per_turn(case: Case) -> int:
    """A small value moves many times in a row, which gives its p99 a meaning."""
    return rotation_length(case) if case.nbytes <= MIB else 1


def take_turns(
    hosts: int, case: Case, contenders: Sequence[Contender], repeats: int
) -> list[Timing]:
    for contender in contenders:
        with errors_naming(contender.peer, case):
            for _ in range(contender.warm_ups):
                contender.turn()

    samples: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    shuffler = random.Random(0)
    for _ in range(repeats):
        # In a fixed order, each would always inherit the same neighbour's caches and clean-up.
        for contender in shuffler.sample(contenders, len(contenders)):
            with errors_naming(contender.peer, case):
                samples[contender] += contender.turn()
    return [
        Timing(hosts, case, c.peer, c.state, tuple(seconds), c.note(), c.moves_value)
        for c, seconds in samples.items()
    ]


@contextmanager
def errors_naming(peer: str, case: Case) -> Iterator[None]:
    """Names the peer and the case in a failure."""
    try:
        yield
    except CommandError as error:
        raise CommandError(f"{peer}, {case}: {error}") from error
