"""What a suite is, what it is given, and what is kept of its run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host, Link
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._targets import Target, Verdict

SYNONYMS = ("tensorway_copy",)
"""Peers that in most suites do what another does, and are measured only if ``--peers`` says."""


@dataclass(frozen=True)
class Options:
    """The command line. None leaves the choice to each suite."""

    sizes: tuple[Case, ...] | None
    peers: tuple[str, ...] | None
    repeats: int
    quick: bool
    hosts: tuple[int, ...]
    links: tuple[Link, ...]
    ranks: tuple[int, ...] | None
    operations: tuple[str, ...] | None
    device: str | None


@dataclass(frozen=True)
class Plan:
    """What one suite is to measure."""

    cases: tuple[Case, ...]
    peers: tuple[str, ...]
    repeats: int
    quick: bool
    host_counts: tuple[int, ...]
    links: tuple[Link, ...]
    """To each other host."""
    ranks: tuple[int, ...] | None
    operations: tuple[str, ...] | None
    device: str | None
    say: Callable[[str], None]

    @property
    def hosts(self) -> tuple[Host, ...]:
        """This host and then the others, if there are any."""
        return (*(link.here for link in self.links[:1]), *(link.there for link in self.links))

    @property
    def layouts(self) -> tuple[Link | None, ...]:
        """For a suite with two ends: None for one host, and the link for two."""
        return tuple(
            self.links[0] if count > 1 else None for count in self.host_counts if count < 3
        )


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
    synonyms: tuple[str, ...] = SYNONYMS

    def plan(self, options: Options, say: Callable[[str], None]) -> Plan:
        wanted = options.peers or set(self.peers).difference(self.synonyms)
        return Plan(
            cases=options.sizes or (self.quick_sizes if options.quick else self.sizes),
            peers=tuple(peer for peer in self.peers if peer in wanted),
            repeats=options.repeats,
            quick=options.quick,
            host_counts=options.hosts,
            links=options.links,
            ranks=options.ranks,
            operations=options.operations,
            device=options.device,
            say=lambda text: say(f"{self.name}: {text}"),
        )


@dataclass(frozen=True)
class Outcome:
    suite: Suite
    results: list[Result]

    @property
    def verdicts(self) -> list[Verdict]:
        return [target.judge(self.results) for target in self.suite.targets]
