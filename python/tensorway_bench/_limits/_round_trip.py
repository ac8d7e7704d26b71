"""The limit for a small request: one byte to another Python process over a Unix socket and back."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorway.cli._common.errors import CommandError
from tensorway_bench._harness._sampling import Contender

_ECHO = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
while byte := os.read(0, 1):
    os.write(0, byte)
"""
_RUNS_PER_TURN = 128


@contextmanager
def round_trip(peer: str) -> Iterator[Contender]:
    ours, theirs = socket.socketpair()

    def turn() -> list[float]:
        seconds = []
        for number in range(_RUNS_PER_TURN):
            sent = bytes([number])
            start = time.perf_counter()
            ours.send(sent)
            received = ours.recv(1)
            seconds.append(time.perf_counter() - start)
            if received != sent:
                raise CommandError(f"wrong result: sent {sent!r} and received {received!r}")
        return seconds

    with subprocess.Popen([sys.executable, "-Ic", _ECHO], stdin=theirs.fileno()), ours:
        theirs.close()
        yield Contender(peer, "warm", turn, lambda: "1-byte round trip", moves_value=False)
