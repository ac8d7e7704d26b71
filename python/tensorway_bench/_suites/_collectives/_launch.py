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

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host
from tensorway_bench._harness._process import Process
from tensorway_bench._suites._collectives._rank import Rank

_START_SECONDS = 60


class RankGroup:
    """Each member runs `Rank.turn`."""

    def __init__(self, members: Sequence[Callable[[str, str, int], list[float]]]) -> None:
        self._members = members

    def turn(self, peer: str, operation: str, case: Case) -> list[float]:
        """The slowest rank's time for each call."""
        with ThreadPoolExecutor(len(self._members)) as threads:
            times = threads.map(lambda member: member(peer, operation, case.nbytes), self._members)
            return [max(each) for each in zip(*times, strict=True)]


def why_not(peer: str) -> str | None:
    if peer == "mpi" and shutil.which("mpirun") is None:
        return "mpirun not found; install Open MPI"
    return why_missing("bench", {"mpi": "mpi4py", "tensorway": "numpy"}.get(peer, "torch"))


def start(
    peers: list[str], hosts: Sequence[Host], ranks: int, stack: ExitStack
) -> dict[str, RankGroup]:
    """The group for each peer. MPI has its own processes, placed by `mpirun`."""
    ours = [peer for peer in peers if peer != "mpi"]
    groups = dict.fromkeys(ours, _start_ours(ours, hosts, ranks, stack)) if ours else {}
    return groups | ({"mpi": _start_mpi(ranks, stack)} if "mpi" in peers else {})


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


def _start_mpi(ranks: int, stack: ExitStack) -> RankGroup:
    path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
    listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
    listener.settimeout(_START_SECONDS)
    options = ["--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]
    program = [sys.executable, "-Pm", str(__package__), path]
    mpirun = subprocess.Popen(["mpirun", *options, *program], stdin=subprocess.DEVNULL)
    stack.callback(_end, mpirun)
    try:
        lines = [
            stack.enter_context(Connection(listener.accept()[0].detach())) for _ in range(ranks)
        ]
    except TimeoutError:
        raise CommandError("mpirun did not start its ranks; is it Open MPI's?") from None
    return RankGroup([partial(_ask, line) for line in lines])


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
