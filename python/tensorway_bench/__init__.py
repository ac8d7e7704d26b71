"""`tensorway bench`: its arguments. The measurements are in `_suites`."""

import argparse
import os
import shlex
from collections.abc import Callable
from ipaddress import IPv4Address
from pathlib import Path
from typing import TypeVar

from tensorway.cli._common.errors import CommandError, require
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import find_link
from tensorway_bench._harness._suite import Options, Suite
from tensorway_bench._suites import SUITES
from tensorway_bench._suites._collectives import OPERATIONS

SUMMARY = "measure Tensorway beside its peers and this machine's limits"

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_REPEATS = 15
_QUICK_REPEATS = 3
_EXAMPLES = """\
examples:
  tensorway bench --json bench.json --plot bench.png
  tensorway bench ray --sizes 2048x32KiB --peers tensorway,gloo
  tensorway bench --remote 'ssh node2' --address 10.0.0.1
  tensorway bench collectives --operations allreduce --ranks 2,8
  tensorway bench --device cuda
"""

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Measures Tensorway, its peers and the machine's limits in turns, checks every byte, and\n"
        "says which targets hold. Wrong bytes are an error; a missed target is not."
    )
    suites = "".join(
        f"  {suite.name:13}{suite.summary}\n  {'':13}peers: {', '.join(suite.peers)}\n"
        for suite in SUITES.values()
    )
    parser.epilog = f"suites:\n{suites}\n{_EXAMPLES}"
    add = parser.add_argument
    add("suites", nargs="*", type=_one(_suite), metavar="SUITE", help="what to run (default: all)")
    add(
        "--sizes",
        type=_many(Case.parse),
        metavar="LIST",
        help="the values to move, each one tensor or COUNTxSIZE, as in 1KiB,256MiB,2048x32KiB",
    )
    add("--peers", type=_many(str), metavar="LIST", help="what to measure (default: all)")
    add(
        "--repeats",
        type=_one(_positive),
        metavar="N",
        help=f"timed turns for each peer; a small value moves many times a turn "
        f"(default: {_REPEATS})",
    )
    add("--quick", action="store_true", help="small sizes and few repeats, as a smoke test")
    add(
        "--remote",
        type=_one(_command),
        action="append",
        default=[],
        metavar="COMMAND",
        help="a prefix that runs a program on another host, which must have this Python at the "
        "same path; give it once for each host",
    )
    add(
        "--address",
        type=_one(IPv4Address),
        metavar="IP",
        help="this host's IPv4 address on the network to measure; goes with --remote",
    )
    add(
        "--hosts",
        type=_many(_positive),
        metavar="LIST",
        help="how many hosts a case spans (default: 1, and with --remote also 2 and all)",
    )
    add(
        "--ranks",
        type=_many(_rank_count),
        metavar="LIST",
        help="how many ranks a collective has (default: 2,4 on one host, and else one a host)",
    )
    add(
        "--operations",
        type=_many(_operation),
        metavar="LIST",
        help=f"which collectives to run (default: {','.join(OPERATIONS)})",
    )
    add(
        "--device",
        metavar="DEVICE",
        help="the torch device of the device suite, which is then the default suite "
        "(default: cuda, where there is one)",
    )
    add("--json", type=Path, metavar="FILE", help="write the results, with every sample")
    add("--plot", type=Path, metavar="FILE", help="draw the timings: .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> None:
    require("bench", "rich", *(["matplotlib"] if arguments.plot else []))
    suites = _choose_suites(arguments)
    _check_outputs(arguments.json, arguments.plot)
    options = _options(arguments)
    from tensorway_bench import _driver

    _driver.run(suites, options, json=arguments.json, plot=arguments.plot)


def _choose_suites(arguments: argparse.Namespace) -> list[Suite]:
    named: list[Suite] = arguments.suites or ([SUITES["device"]] if arguments.device else [])
    if arguments.device and SUITES["device"] not in named:
        raise CommandError("--device goes with the device suite")
    for suite in named:
        require("bench", *suite.needs)
    suites = list(dict.fromkeys(named or SUITES.values()))
    if arguments.peers is None:
        return suites
    known = dict.fromkeys(peer for suite in suites for peer in suite.peers)
    for peer in arguments.peers:
        if peer not in known:
            raise CommandError(f"no peer is named {peer!r}; choose from {', '.join(known)}")
    return [suite for suite in suites if set(suite.peers) & set(arguments.peers)]


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """A run takes minutes, so what would stop its results being saved is found first."""
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise CommandError(f"--plot {plot} must end in one of {', '.join(_PLOT_FORMATS)}")
    for path in filter(None, (json, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise CommandError(f"cannot write {path}")


def _options(arguments: argparse.Namespace) -> Options:
    if bool(arguments.remote) != bool(arguments.address):
        raise CommandError("--remote and --address go together")
    available = 1 + len(arguments.remote)
    hosts = arguments.hosts or tuple(sorted({1, min(2, available), available}))
    if max(hosts) > available:
        raise CommandError(f"--hosts takes at most {available}: one more for each --remote")
    return Options(
        sizes=arguments.sizes,
        peers=arguments.peers,
        repeats=arguments.repeats or (_QUICK_REPEATS if arguments.quick else _REPEATS),
        quick=arguments.quick,
        hosts=hosts,
        links=tuple(
            find_link(remote, str(arguments.address))
            for remote in arguments.remote[: max(hosts) - 1]
        ),
        ranks=arguments.ranks,
        operations=arguments.operations,
        device=arguments.device,
    )


def _suite(name: str) -> Suite:
    if name not in SUITES:
        raise ValueError(f"no suite is named {name!r}; choose from {', '.join(SUITES)}")
    return SUITES[name]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def _rank_count(text: str) -> int:
    if _positive(text) < 2:
        raise ValueError("a collective needs at least 2 ranks")
    return int(text)


def _operation(name: str) -> str:
    if name not in OPERATIONS:
        raise ValueError(f"no collective is named {name!r}; choose from {', '.join(OPERATIONS)}")
    return name


def _command(text: str) -> tuple[str, ...]:
    if not text.strip():
        raise ValueError("the command is empty")
    return tuple(shlex.split(text))


def _one(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse type that keeps `parse`'s own error message."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _many(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """An argparse type for a comma-separated list, with repeats dropped."""
    return _one(lambda text: tuple(dict.fromkeys(parse(item.strip()) for item in text.split(","))))
