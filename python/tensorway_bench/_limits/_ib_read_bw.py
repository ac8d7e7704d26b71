"""The limit of RDMA between two hosts: perftest's ib_read_bw, on the best port of each."""

import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import MIB
from tensorway.cli._doctor._findings import examine
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Skipped
from tensorway_bench._harness._sampling import Contender

_PEER = "ib_read_bw"
_FEWEST_READS = 5  # It refuses fewer.
_START_SECONDS = 10
_DEADLINE_SECONDS = 120


@contextmanager
def ib_read_bw(link: Link, case: Case) -> Iterator[Contender | Skipped]:
    """A turn reads about as much as `case` holds, and gives the time for `case` at its rate."""
    with link.there.start(_End) as source, link.here.start(_End) as reader:
        ports = [end.call(_End.find_port) for end in (source, reader)]
        if not all(ports):
            yield Skipped(_PEER, "both hosts need an RDMA port, and perftest on the PATH")
            return
        reads = max(case.nbytes // MIB, _FEWEST_READS)
        yield Contender(
            _PEER,
            "warm",
            turn=lambda: [case.nbytes / _rate(link, source, reader, reads)],
            note=lambda: f"{ports[0]} to {ports[1]}",
            warm_ups=0,
        )


def _rate(link: Link, source: Process["_End"], reader: Process["_End"], reads: int) -> float:
    flags = [f"--size={MIB}", f"--iters={reads}", "--report_gbits", "--output=bandwidth", "-F"]
    port = source.call(_End.serve, flags)
    return reader.call(_End.read, [*flags, f"--port={port}", link.there.address])


class _End:
    def __init__(self) -> None:
        self._command = [_PEER]
        self._server: subprocess.Popen[bytes] | None = None

    def find_port(self) -> str | None:
        """The port that Tensorway would use first."""
        ports = [(port.rank, port.name) for port in examine().rdma if port.rank and port.up]
        if not (ports and shutil.which(_PEER)):
            return None
        _, name = min(ports)
        device, _, number = name.rpartition(":")
        self._command = [_PEER, f"--ib-dev={device}", f"--ib-port={number}"]
        return name

    def serve(self, flags: list[str]) -> int:
        """Starts a server for one client, and returns its TCP port."""
        self.close()
        with socket.create_server(("", 0)) as placeholder:
            port: int = placeholder.getsockname()[1]
        command = [*self._command, *flags, f"--port={port}"]
        self._server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        return port

    def read(self, flags: list[str]) -> float:
        """Bytes a second. The server does not say when it listens, so this tries until it does."""
        give_up = time.monotonic() + _START_SECONDS
        while True:
            try:
                run = subprocess.run(
                    [*self._command, *flags],
                    capture_output=True,
                    text=True,
                    timeout=_DEADLINE_SECONDS,
                )
            except subprocess.TimeoutExpired as error:
                raise CommandError(f"it did not finish in {_DEADLINE_SECONDS} s") from error
            if run.returncode == 0:
                return float(run.stdout.split()[-1]) * 1e9 / 8
            if "Couldn't connect" not in run.stderr or time.monotonic() > give_up:
                raise CommandError(" ".join((run.stderr or run.stdout).split()))
            time.sleep(0.05)

    def close(self) -> None:
        if self._server:
            self._server.kill()
            self._server.wait()
