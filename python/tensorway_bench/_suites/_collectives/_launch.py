"""Starts the ranks, and has all take a turn at once."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeAlias

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host
from tensorway_bench._harness._process import Process
from tensorway_bench._suites._collectives._rank import Rank

MPI_PEERS = ("mpi", "mpi_tuned")
"""Open MPI with its defaults, which are best for small calls, and with settings for large ones."""

_START_SECONDS = 60
# Open MPI allocates scratch memory for each large call. These keep it warm for the next.
_WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
# For 64 MiB on two ranks, this ring took 16 ms, the default 39, and the others 32 or more.
_SEGMENTED_RING = {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "5",
    "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": str(256 << 10),
}
# Two copies through shared memory took a broadcast of 1 MiB from 378 µs to 190, but slow that ring.
_TWO_COPIES = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}

_Member: TypeAlias = Callable[[str, str, int], list[float]]


class RankGroup:
    """Each member runs `Rank.turn`. An operation that is named here has members of its own."""

    def __init__(self, members: Sequence[_Member], **by_operation: Sequence[_Member]) -> None:
        self._members, self._by_operation = members, by_operation

    def turn(self, peer: str, operation: str, case: Case) -> list[float]:
        """The slowest rank's time for each call."""
        members = self._by_operation.get(operation, self._members)
        with ThreadPoolExecutor(len(members)) as threads:
            times = threads.map(lambda member: member(peer, operation, case.nbytes), members)
            return [max(each) for each in zip(*times, strict=True)]


def why_not(peer: str) -> str | None:
    if peer in MPI_PEERS and shutil.which("mpirun") is None:
        return "mpirun not found; install Open MPI"
    modules = {"tensorway": "numpy", **dict.fromkeys(MPI_PEERS, "mpi4py")}
    return why_missing("bench", modules.get(peer, "torch"))


def start(
    peers: list[str], hosts: Sequence[Host], ranks: int, stack: ExitStack
) -> dict[str, RankGroup]:
    """The group for each peer. MPI has its own processes, placed by `mpirun`."""
    ours = [peer for peer in peers if peer not in MPI_PEERS]
    groups = dict.fromkeys(ours, _start_ours(ours, hosts, ranks, stack)) if ours else {}
    if "mpi" in peers:
        groups["mpi"] = RankGroup(_start_mpi(ranks, {}, stack))
    if "mpi_tuned" in peers:
        ring = _start_mpi(ranks, _WARM_HEAP | _SEGMENTED_RING, stack)
        groups["mpi_tuned"] = RankGroup(
            _start_mpi(ranks, _WARM_HEAP | _TWO_COPIES, stack), allreduce=ring
        )
    return groups


def _start_ours(peers: list[str], hosts: Sequence[Host], ranks: int, stack: ExitStack) -> RankGroup:
    places = [hosts[rank * len(hosts) // ranks] if hosts else None for rank in range(ranks)]
    processes = [
        stack.enter_context((place.start if place else Process)(partial(Rank, rank, ranks)))
        for rank, place in enumerate(places)
    ]
    address = hosts[0].address if hosts else "127.0.0.1"
    native, store = (f"{address}:{processes[0].call(Rank.free_port, address)}" for _ in range(2))

    def join(process: Process[Rank], place: Host | None) -> None:
        process.call(Rank.join, peers, place.interface if place else "lo", native, store)

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(join, processes, places))
    return RankGroup([partial(_turn, process) for process in processes])


def _turn(process: Process[Rank], peer: str, operation: str, nbytes: int) -> list[float]:
    return process.call(Rank.turn, peer, operation, nbytes)


def _start_mpi(ranks: int, settings: dict[str, str], stack: ExitStack) -> list[_Member]:
    path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
    listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
    listener.settimeout(_START_SECONDS)
    options = ["--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]
    program = [sys.executable, "-Pm", str(__package__), path]
    mpirun = subprocess.Popen(
        ["mpirun", *options, *program], stdin=subprocess.DEVNULL, env=os.environ | settings
    )
    stack.callback(_end, mpirun)
    try:
        lines = [
            stack.enter_context(Connection(listener.accept()[0].detach())) for _ in range(ranks)
        ]
    except TimeoutError:
        raise CommandError("mpirun did not start its ranks; is it Open MPI's?") from None
    return [partial(_ask, line) for line in lines]


def _ask(line: Connection, *arguments: object) -> list[float]:
    try:
        line.send(arguments)
        answer: list[float] | CommandError = line.recv()
    except (EOFError, ConnectionError):
        raise CommandError("an MPI rank has exited") from None
    if isinstance(answer, CommandError):
        raise answer
    return answer


def _end(mpirun: subprocess.Popen[bytes]) -> None:
    try:
        mpirun.wait(10)
    except subprocess.TimeoutExpired:
        mpirun.terminate()
        mpirun.wait()
