"""Runs the Ray suite: the peers' actors stay up, and take turns at each case."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link, host_count
from tensorway_bench._harness._results import Result, Skipped, Timing, hosts_in_words
from tensorway_bench._harness._sampling import Contender, errors_naming, runs_per_turn, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._limits._memcpy import Memcpy
from tensorway_bench._suites._ray._cluster import cluster
from tensorway_bench._suites._ray._pair import Pair
from tensorway_bench._suites._ray._peers import FAN_OUT, PEERS, WRITE, Work

# A hop takes milliseconds however small it is; this gives over 100 runs at the default repeats.
_MOST_HOPS_PER_TURN = 8
# Below this, Ray's own time hides what further readers or a write cost.
_LARGE = 16 * MIB


def run(plan: Plan) -> Iterator[Result]:
    names = [name for name in plan.peers if name in PEERS]
    if "nixl" in names and (reason := why_missing("bench", "nixl")):
        names.remove("nixl")
        yield Skipped("nixl", reason)
    # NIXL's threads poll even when it is idle. That would take cores from every other peer, so
    # its actors live only while it is being measured.
    rounds = [name for name in names if name != "nixl"], [name for name in names if name == "nixl"]
    plan.say("starting Ray")
    with cluster(next(filter(None, plan.layouts), None)) as nodes:
        for link in plan.layouts:
            results = list(_run_round(plan, Work(), rounds[0], link, nodes, "memcpy" in plan.peers))
            results += _run_round(plan, Work(), rounds[1], link, nodes, False)
            yield from (result for result in results if not isinstance(result, Timing))
            timings = [result for result in results if isinstance(result, Timing)]
            yield from sorted(timings, key=lambda timing: plan.cases.index(timing.case))
            if link is None:
                yield from _run_other_works(plan, names, nodes)


def _run_other_works(plan: Plan, names: list[str], nodes: tuple[str, str]) -> Iterator[Result]:
    """With the largest lone tensor. Each has new actors, since one that has written gets copies."""
    large = [case for case in plan.cases if case.count == 1 and case.size >= _LARGE]
    for work in (FAN_OUT, WRITE) if large else ():
        largest = replace(plan, cases=(max(large, key=lambda case: case.size),))
        peers = [name for name in names if name in work.peers]
        for result in _run_round(largest, work, peers, None, nodes, False):
            yield replace(result, work=work.name) if isinstance(result, Timing) else result


def _run_round(
    plan: Plan,
    work: Work,
    names: list[str],
    link: Link | None,
    nodes: tuple[str, str],
    memcpy: bool,
) -> Iterator[Result]:
    if not (names or memcpy):
        return
    where = hosts_in_words(host_count(link))
    plan.say(f"{where}, starting actors")
    with ExitStack() as stack:
        families = {PEERS[name].family: PEERS[name] for name in names}
        pairs = {
            family: stack.enter_context(closing(Pair(peer, work, link, *nodes)))
            for family, peer in families.items()
        }
        for family, peer in families.items():
            try:
                pairs[family].connect(peer, plan.cases)
            except CommandError as error:
                # NIXL's wheel installs on machines where its backends cannot start.
                if family != "nixl":
                    raise CommandError(f"{family}: {error}") from error
                del pairs[family]
                yield Skipped(family, f"does not work on {where}: {error}")

        ready = {name: pairs[PEERS[name].family] for name in names if PEERS[name].family in pairs}
        for case in plan.cases:
            plan.say(f"{where}, {case}")
            for pair in pairs.values():
                pair.prepare(case)
            yield from _run_case(plan, host_count(link), case, ready, memcpy)


def _run_case(
    plan: Plan, hosts: int, case: Case, pairs: dict[str, Pair], memcpy: bool
) -> Iterator[Timing]:
    def turn(name: str) -> list[float]:
        runs = min(runs_per_turn(case), _MOST_HOPS_PER_TURN)
        return [pairs[name].hop(PEERS[name]) for _ in range(runs)]

    for name, pair in pairs.items():
        pair.trim()
        with errors_naming(name, case):
            seconds = pair.hop(PEERS[name])
        yield Timing(hosts, case, name, "cold", (seconds,), "first hop of this size")

    contenders = [
        Contender(name, "warm", partial(turn, name), pair.path) for name, pair in pairs.items()
    ]
    with ThreadPoolExecutor(1) as helpers:
        if hosts == 1 and memcpy:
            contenders.append(Memcpy(case, helpers).contender("memcpy", "warm", threads=1))
        yield from take_turns(hosts, case, contenders, plan.repeats)
