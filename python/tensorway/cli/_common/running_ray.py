"""A Ray cluster that is running already."""

import logging
import os
import socket
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from tensorway.cli._common.errors import CommandError, one_line

_CONNECT_SECONDS = 20


@contextmanager
def joined(address: str, flag: str) -> Iterator[None]:
    """Makes this process a driver of the cluster. `flag` is how the command takes an address."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with _stdout_to_stderr():
        try:
            _check_listening(address)
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise CommandError(
                f"cannot join a Ray cluster at {address!r} ({one_line(error)}); start one with "
                f"`ray start --head`, or give its address: {flag} HOST:PORT"
            ) from error
        try:
            yield
        finally:
            ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray would keep trying a wrong port for minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and "://" not in host:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Ray's C++ code prints its warnings to stdout, where they would spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def living_nodes() -> dict[str, str]:
    """Each node's id, by a name that tells it from the others."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    sharing = Counter(node["NodeManagerAddress"] for node in nodes)
    named = {}
    for node in nodes:
        address, id = node["NodeManagerAddress"], node["NodeID"]
        named[address if sharing[address] == 1 else f"{address}/{id[:6]}"] = id
    return dict(sorted(named.items()))
