"""`tensorway status`: what each process of a running Ray cluster holds and has received."""

import argparse
import json
import math
import os
import signal
from dataclasses import asdict

from tensorway.cli._common.errors import require

SUMMARY = "list the live values, memory and traffic of each actor in a running Ray cluster"

_TIMEOUT = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists each process of a running Ray cluster that has used Tensorway, by node: its live\n"
        "values, the memory that it holds, and the bytes that it has received by each path.\n"
        "Run it on any node of the cluster."
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON, with every live value")
    add("--address", help="the cluster's HOST:PORT (default: RAY_ADDRESS, or this host's cluster)")
    add(
        "--timeout",
        type=_seconds,
        default=_TIMEOUT,
        metavar="SECONDS",
        help=f"how long to wait for a process that does not answer (default: {_TIMEOUT:g})",
    )


def run(arguments: argparse.Namespace) -> None:
    require("ray", "ray", "rich")
    from tensorway.cli._status import _cluster, _text

    address = arguments.address or os.environ.get("RAY_ADDRESS") or "auto"
    cluster = _cluster.survey(address, arguments.timeout)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A pipe to `head` is no error.
    if arguments.json:
        print(json.dumps(asdict(cluster), indent=2))
    else:
        _text.show(cluster)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, up to 3600")
    return seconds
