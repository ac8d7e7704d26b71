"""Puts and gets through TransferQueue. A cluster has one queue, so the backends run in turn."""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from contextlib import ExitStack

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import KIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link
from tensorway_bench._harness._results import Reading, Result, Skipped, Timing, hosts_in_words
from tensorway_bench._harness._sampling import errors_naming, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._limits._iperf import iperf
from tensorway_bench._suites._store import _backends
from tensorway_bench._suites._store import _names as names
from tensorway_bench._suites._store._actors import pair
from tensorway_bench._suites._store._client import Client
from tensorway_bench._suites._store._endpoints import Call, distinct_rows, labels, series
from tensorway_bench._suites._store._rows import Field
from tensorway_bench._suites._store._targets import LAYOUTS, layout_name

_OURS = ("tensorway", "fields", "crowd")
_CLIENTS = 64

_seeds = itertools.count()


def run(plan: Plan, links: tuple[Link, ...], nodes: tuple[str, str]) -> Iterator[Result]:
    hosts, link = 1 + len(links), links[0] if links else None
    backends = ["tensorway"] * any(peer in plan.peers for peer in _OURS)
    for peer in filter(plan.peers.__contains__, names.RIVALS):
        if reason := _backends.why_absent(peer):
            yield Skipped(peer, reason)
        else:
            backends.append(peer)
    if not backends:
        return
    compared = [case for case in plan.cases if case.nbytes <= names.LARGEST_COMPARED]
    room = max((case.nbytes for case in compared), default=0)
    if hosts > 2:
        yield from _link_rate(plan, links, compared)
    with pair(Client, link, nodes, direct=False) as ends:
        for peer in backends:
            plan.say(f"{hosts_in_words(hosts)}, starting {peer}")
            try:
                with ExitStack() as stack:
                    backend = stack.enter_context(_backends.config(peer, hosts, room))
                    for end in ends:
                        stack.callback(end, "stop")
                        end("start", backend)
                    for case in compared if peer in plan.peers else ():
                        plan.say(f"{hosts_in_words(hosts)}, {peer}, {case}")
                        layouts = {peer: (1, False)}
                        yield from _exchange(plan, hosts, case, layouts, ends, names.PUT, names.GET)
                    if peer == "tensorway" and hosts == 1:
                        yield from _ours_alone(plan, ends)
            except CommandError as error:
                if peer == "tensorway" or "wrong result" in str(error):
                    raise
                yield Skipped(peer, f"does not work on {hosts_in_words(hosts)}: {error}")


def _link_rate(plan: Plan, links: tuple[Link, ...], cases: list[Case]) -> Iterator[Result]:
    """The limit of a put whose second copy leaves the writer's host."""
    for case in cases:
        with iperf(links[0], case) as limit:
            if isinstance(limit, Skipped):
                yield limit
                return
            for timing in take_turns(1 + len(links), case, [limit], plan.repeats):
                yield dataclasses.replace(timing, work=names.PUT)


def _exchange(
    plan: Plan,
    hosts: int,
    case: Case,
    layouts: dict[str, tuple[int, bool]],
    ends: tuple[Call, Call],
    *works: str,
) -> Iterator[Timing]:
    """Each layout in turn puts new contents, gets them and clears them. Its first turn is cold."""
    (writer, reader), shuffler = ends, random.Random(0)
    runs: dict[str, list[list[float]]] = {name: [] for name in layouts}
    for _ in range(1 + plan.repeats):
        for name in shuffler.sample(list(layouts), len(layouts)):
            count, ragged = layouts[name]
            fields = [
                Field(case.size // count, case.count, next(_seeds), ragged) for _ in range(count)
            ]
            with errors_naming(name, case):
                runs[name].append([writer("put", fields), reader("get", fields)])
                if names.FIELDS_LOOKUP in works:
                    runs[name][-1].append(reader("look_up", case.count))
                writer("clear", case.count)
    for name, turns in runs.items():
        for work, seconds in zip(works, zip(*turns, strict=True), strict=True):
            if len(layouts) == 1:
                yield Timing(hosts, case, name, "cold", seconds[:1], work=work)
            yield Timing(hosts, case, name, "warm", seconds[1:], work=work)


def _ours_alone(plan: Plan, ends: tuple[Call, Call]) -> Iterator[Result]:
    writer, reader = ends
    if "fields" in plan.peers:
        plan.say("1 host, fields")
        case = Case(32 * KIB, 64) if plan.quick else names.FIELDS_CASE
        layouts = {layout_name(*layout): layout for layout in LAYOUTS}
        works = names.FIELDS_PUT, names.FIELDS_GET, names.FIELDS_LOOKUP
        yield from _exchange(plan, 1, case, layouts, ends, *works)
    if "crowd" in plan.peers:
        plan.say(f"1 host, {_CLIENTS} clients")
        field = Field(KIB if plan.quick else 128 * KIB, 32, seed=0)
        faults = reader("crowd", _CLIENTS, field, 2 if plan.quick else 10)
        case = Case(field.size, field.count * _CLIENTS)
        yield Reading(1, case, "crowd", names.FAULTS, "count", *faults)
    large = [case for case in plan.cases if case.nbytes > names.LARGEST_COMPARED]
    # A unit keeps the pages that it has used, and the largest result needs them most.
    large.sort(key=lambda case: -case.nbytes)
    for case in large if "tensorway" in plan.peers else ():
        plan.say(f"1 host, tensorway, {case}")
        field = Field(case.size, distinct_rows(case, lent=False), next(_seeds))
        if field.count == 0:
            yield Skipped("tensorway", f"{case} does not fit in this host's free memory")
            continue
        with errors_naming("tensorway", case):
            writer("put_in_pieces", field)
            like = labels(1, case, "tensorway", names.GET)
            yield from series(like, field, ends, "get_rows", plan.repeats, names.EXTRA)
            writer("clear", field.count)
