"""What a suite is, what it is given, and what is kept of its run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorway.cli._bench._case import Case
from tensorway.cli._bench._hosts import Link
from tensorway.cli._bench._results import Result
from tensorway.cli._bench._targets import Target, Verdict


@dataclass(frozen=True)
class Options:
    """The command line. None leaves the choice to each suite."""

    sizes: tuple[Case, ...] | None
    peers: tuple[str, ...] | None
    repeats: int
    quick: bool
    hosts: tuple[int, ...]
    link: Link | None


@dataclass(frozen=True)
class Plan:
    """What one suite is to measure. `layouts` holds None for one host, and the link for two."""

    cases: tuple[Case, ...]
    peers: tuple[str, ...]
    repeats: int
    quick: bool
    layouts: tuple[Link | None, ...]
    say: Callable[[str], None]


@dataclass(frozen=True)
class Suite:
    """A family of measurements. `needs` names the modules without which none can be taken."""

    name: str
    summary: str
    peers: tuple[str, ...]
    sizes: tuple[Case, ...]
    quick_sizes: tuple[Case, ...]
    targets: tuple[Target, ...]
    run: Callable[[Plan], Iterable[Result]]
    needs: tuple[str, ...] = ()

    def plan(self, options: Options, say: Callable[[str], None]) -> Plan:
        return Plan(
            cases=options.sizes or (self.quick_sizes if options.quick else self.sizes),
            peers=tuple(peer for peer in self.peers if peer in (options.peers or self.peers)),
            repeats=options.repeats,
            quick=options.quick,
            layouts=tuple(options.link if hosts > 1 else None for hosts in options.hosts),
            say=lambda text: say(f"{self.name}: {text}"),
        )


@dataclass(frozen=True)
class Outcome:
    suite: Suite
    results: list[Result]

    @property
    def verdicts(self) -> list[Verdict]:
        return [target.judge(self.results) for target in self.suite.targets]
