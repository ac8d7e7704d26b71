"""`tensorway run`: runs a Ray program as it is, with its large tensors carried by Tensorway."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import tensorway_startup
from tensorway._store.store import parse_capacity
from tensorway.cli._common.errors import CommandError, require

SUMMARY = "run a Ray program unchanged, with its large tensors and arrays carried by Tensorway"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a program as if it called tensorway.ray.enable(objects=True) before ray.init.\n\n"
        "  tensorway run train.py --its --own --arguments\n"
        "  tensorway run -m package.module\n"
        "  tensorway run bash launch.sh"
    )
    parser.add_argument(
        "--capacity",
        metavar="SIZE",
        help="the most memory that Tensorway holds objects in on each node, such as 64GiB "
        "(default: a third of what Ray's object store leaves)",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as for python"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM ...",
        help="a Python script, or a command that starts one, and then its arguments",
    )


def run(arguments: argparse.Namespace) -> None:
    require("ray", "ray", "wrapt")
    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words:
        raise CommandError("run needs a program, as in: tensorway run train.py")
    command = [sys.executable, "-m", *words] if arguments.is_module else _command(words)
    site = str(Path(tensorway_startup.__file__).with_name("site"))
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
        tensorway_startup.OBJECTS: str(parse_capacity(arguments.capacity) or 0),
    }
    # The program takes this process over, and with it its signals and its exit status.
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise CommandError(f"cannot run {command[0]}: {error.strerror}") from None


def _command(words: list[str]) -> list[str]:
    path = Path(words[0])
    if not (path.suffix == ".py" or path.is_dir()) and shutil.which(words[0]):
        return words
    if not path.exists():
        raise CommandError(f"{words[0]} is neither a file nor a command")
    return ["bash" if path.suffix == ".sh" else sys.executable, *words]
