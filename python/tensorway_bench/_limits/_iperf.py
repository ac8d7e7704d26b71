"""The limit between two hosts: iperf3, with whichever of its settings is fastest on the link."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from tensorway.cli._common.errors import CommandError
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Skipped
from tensorway_bench._harness._sampling import Contender

_PEER = "iperf3"
_RUN_SECONDS = 1
_DEADLINE_SECONDS = 30


@contextmanager
def iperf(link: Link, case: Case) -> Iterator[Contender | Skipped]:
    """A turn is one second of iperf3, reported as the time that `case` would take at its rate."""
    with link.there.start(_Client) as client:
        if not (shutil.which("iperf3") and client.call(_Client.is_installed)):
            yield Skipped(_PEER, "iperf3 must be on the PATH of both hosts")
            return
        best = max(_settings(), key=lambda flags: _rate(link, client, flags))
        yield Contender(
            _PEER,
            "warm",
            turn=lambda: [case.nbytes / _rate(link, client, best)],
            note=lambda: best,
            warm_ups=0,
        )


def _settings() -> list[str]:
    """`-Z` sends without a copy, `-P` is the number of streams, and `-l` the size of a write."""
    cores = len(os.sched_getaffinity(0))
    streams = sorted({1, 2, min(cores, 8)})
    return ["-P 1 -l 1M", *(f"-Z -P {n} -l {size}" for n in streams for size in ("128K", "1M"))]


def _rate(link: Link, client: Process["_Client"], flags: str) -> float:
    """Bytes a second, as the receiver counted them."""
    address = link.here.address
    with socket.create_server((address, 0)) as placeholder:
        port = str(placeholder.getsockname()[1])
    command = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", address, "--port", port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not any("listening" in line for line in server.stdout):
                raise CommandError(f"iperf3 cannot listen on {address}:{port}")
            return client.call(_Client.send, ["--client", address, "--port", port, *flags.split()])
        finally:
            server.kill()


class _Client:
    def is_installed(self) -> bool:
        return shutil.which("iperf3") is not None

    def send(self, flags: list[str]) -> float:
        command = ["iperf3", "--json", "--time", str(_RUN_SECONDS), *flags]
        try:
            run = subprocess.run(command, capture_output=True, text=True, timeout=_DEADLINE_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"iperf3 did not finish in {_DEADLINE_SECONDS} s") from error
        if not run.stdout:
            raise CommandError(f"iperf3 failed: {run.stderr.strip()}")
        report = json.loads(run.stdout)
        if "error" in report:
            raise CommandError(f"iperf3 failed: {report['error']}")
        return float(report["end"]["sum_received"]["bits_per_second"]) / 8
