"""The `tensorway` command. Its flags are public, and its modules are not."""

import argparse
import sys
from collections.abc import Sequence

import tensorway as tw
from tensorway.cli import _demo, _doctor, _run, _status
from tensorway.cli._common.errors import CommandError

__all__ = ["main"]

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, or the process's arguments, and returns its exit status."""
    import tensorway_bench  # Here, because it imports this package's `_common`.

    parser = argparse.ArgumentParser(
        prog="tensorway",
        description="Moves tensors directly between Ray actors.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tensorway {tw.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in (
        ("run", _run),
        ("demo", _demo),
        ("bench", tensorway_bench),
        ("doctor", _doctor),
        ("status", _status),
    ):
        subparser = commands.add_parser(
            name,
            help=command.SUMMARY,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)

    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (CommandError, tw.Error) as error:
        print(f"tensorway: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
