"""Collectives beside Gloo's and Open MPI's, by the conventions of nccl-tests."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import KIB, MIB
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._hosts import Host
from tensorway_bench._harness._results import Result, Skipped, hosts_in_words
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed
from tensorway_bench._limits._iperf import iperf
from tensorway_bench._suites._collectives import _launch
from tensorway_bench._suites._collectives._buffers import BUS_FACTORS
from tensorway_bench._suites._collectives._targets import (
    BusShare,
    NeverSlower,
    Overhead,
    Steady,
    work_name,
)

OPERATIONS = tuple(BUS_FACTORS)
_LIBRARIES = ("tensorway", "tensorway_torch", "idle_backend", "gloo", *_launch.MPI_PEERS)
# The two calls that the backend which does nothing has, and that have targets at every size.
_COMMON = ("allreduce", "broadcast")
_COMMON_WORKS = tuple(work_name(operation, 2) for operation in _COMMON)


def _run(plan: Plan) -> Iterator[Result]:
    if any(case.count > 1 for case in plan.cases):
        raise CommandError("collectives: --sizes takes single tensors, not COUNTxSIZE")
    for count in plan.host_counts:
        hosts = plan.hosts[:count] if count > 1 else ()
        for ranks in plan.ranks or ((count,) if hosts else (2,) if plan.quick else (2, 4)):
            yield from _run_group(plan, hosts, ranks)


def _run_group(plan: Plan, hosts: tuple[Host, ...], ranks: int) -> Iterator[Result]:
    """`hosts` is empty for this host alone."""
    count = len(hosts) or 1
    local_only = ("idle_backend", *_launch.MPI_PEERS) if hosts else ()
    wanted = [peer for peer in plan.peers if peer in _LIBRARIES and peer not in local_only]
    skipped = {peer: reason for peer in wanted if (reason := _launch.why_not(peer))}
    yield from (Skipped(peer, reason) for peer, reason in skipped.items())
    with ExitStack() as stack:
        plan.say(f"{hosts_in_words(count)}, starting {ranks} ranks")
        groups = _launch.start(
            [peer for peer in wanted if peer not in skipped], hosts, ranks, stack
        )
        for operation in plan.operations or OPERATIONS:
            work, factor = work_name(operation, ranks), BUS_FACTORS[operation](ranks)
            for case in plan.cases:
                plan.say(f"{hosts_in_words(count)}, {work}, {case}")
                contenders = [
                    Contender(
                        peer,
                        "warm",
                        partial(group.turn, peer, operation, case),
                        warm_ups=1,
                        moves_value=peer != "idle_backend",
                    )
                    for peer, group in groups.items()
                    if peer != "idle_backend" or operation in _COMMON
                ]
                for timing in take_turns(count, case, contenders, plan.repeats):
                    yield replace(
                        timing, work=work, bus_factor=factor if timing.moves_value else None
                    )
    if hosts and "iperf3" in plan.peers:
        yield from _link_rate(plan, count, max(plan.cases, key=lambda case: case.nbytes))


def _link_rate(plan: Plan, count: int, case: Case) -> Iterator[Result]:
    with iperf(plan.links[0], case) as entry:
        yield from [entry] if isinstance(entry, Skipped) else take_turns(count, case, [entry], 3)


def _speed(operation: str, ranks: int, size: int, peer: str, *rivals: str, goal: float) -> Speed:
    return Speed(1, Case(size), peer, rivals, goal, work=work_name(operation, ranks))


SUITE = Suite(
    name="collectives",
    summary="float32 collectives on tw.Group (tensorway) and torch.distributed (tensorway_torch)",
    peers=(*_LIBRARIES, "iperf3"),
    sizes=cases("1KiB", "64KiB", "1MiB", "64MiB", "256MiB"),
    quick_sizes=cases("1KiB", "1MiB"),
    targets=(
        _speed("allreduce", 2, 64 * MIB, "tensorway", "gloo", "mpi", goal=3),
        _speed("allreduce", 2, 64 * MIB, "tensorway", *_launch.MPI_PEERS, goal=3),
        *(NeverSlower(1, "tensorway", peer, _COMMON_WORKS) for peer in _launch.MPI_PEERS),
        *(
            Overhead(work, Case(KIB), "tensorway_torch", "idle_backend", 8e-6)
            for work in _COMMON_WORKS
        ),
        Steady("tensorway_torch", _COMMON_WORKS, 2),
        _speed("allreduce", 4, 64 * MIB, "tensorway", "gloo", "mpi", goal=2),
        _speed("broadcast", 2, 64 * MIB, "tensorway", "mpi", goal=1.1),
        _speed("allreduce", 2, KIB, "tensorway_torch", "gloo", goal=10),
        replace(_speed("allreduce", 2, KIB, "tensorway", "mpi", goal=1.5), as_time=True),
        *(NeverSlower(hosts, "tensorway_torch", "gloo") for hosts in (1, 2)),
        *(BusShare(4, name, Case(64 * MIB), 0.85) for name in ("allreduce", "broadcast")),
    ),
    run=_run,
)
