"""`tensorway doctor`: what this host, or each node of a Ray cluster, has to move data with."""

import argparse
import json
from dataclasses import asdict

from tensorway.cli._common.errors import CommandError, require
from tensorway.cli._common.units import MIB, exact_bytes, parse_bytes
from tensorway.cli._doctor import _text
from tensorway.cli._doctor._findings import Cluster, Host, examine

SUMMARY = "check the network, RDMA, GPUs and limits, and say how to mend what is wrong"

_SIZE = 64 * MIB
_PAIRS = 64
_EXAMPLES = """\
examples:
  tensorway doctor
  TENSORWAY_INTERFACES=ib0 TENSORWAY_TRANSPORTS=shm,rdma tensorway doctor --ray
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists the interfaces, RDMA devices, GPUs, limits and versions that Tensorway finds\n"
        "under the TENSORWAY_* variables, and each problem with its remedy. It exits with 1 if a\n"
        "problem would make transfers fail, and with 0 if it would only slow them."
    )
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("--json", action="store_true", help="print the findings as JSON")
    add(
        "--ray",
        nargs="?",
        const="auto",
        metavar="ADDRESS",
        help="check inside a worker on every node of a running Ray cluster, and measure gets "
        "between the nodes",
    )
    add(
        "--size",
        type=_size,
        help=f"with --ray, the size of each get (default: {exact_bytes(_SIZE)})",
    )
    add(
        "--pairs",
        type=_count,
        metavar="N",
        help=f"with --ray, the most pairs to measure; more are sampled (default: {_PAIRS})",
    )


def run(arguments: argparse.Namespace) -> None:
    findings: Host | Cluster
    if arguments.ray is None:
        if arguments.size is not None or arguments.pairs is not None:
            raise CommandError("--size and --pairs go with --ray")
        findings = examine()
    else:
        require("ray", "ray")
        from tensorway.cli._doctor import _cluster

        pairs = _PAIRS if arguments.pairs is None else arguments.pairs
        findings = _cluster.examine(arguments.ray, arguments.size or _SIZE, pairs)
    print(json.dumps(asdict(findings), indent=2) if arguments.json else _text.render(findings))
    if errors := sum(problem.severity == "error" for problem in findings.problems):
        raise CommandError(f"found {errors} {'error' if errors == 1 else 'errors'}")


def _size(text: str) -> int:
    try:
        nbytes = parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if nbytes == 0:
        raise argparse.ArgumentTypeError(f"{text!r} holds no bytes")
    return nbytes


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
