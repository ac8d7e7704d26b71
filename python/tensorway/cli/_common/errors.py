"""Failures that the command reports in one line, with no traceback."""

from importlib.util import find_spec


class CommandError(Exception):
    """The command cannot go on, for a reason that the message gives in full."""


def why_missing(extra: str, *modules: str) -> str | None:
    """Says which of `modules` are not installed and how to get them, without importing any."""
    missing = [module for module in modules if find_spec(module) is None]
    if not missing:
        return None
    return f"{', '.join(missing)} not installed; run: pip install 'tensorway[{extra}]'"


def require(extra: str, *modules: str) -> None:
    """Raises unless all `modules`, which come with the package's `extra`, are installed."""
    if reason := why_missing(extra, *modules):
        raise CommandError(reason)


def one_line(error: BaseException) -> str:
    """The gist of another library's error, looking through Ray's wrapper to its cause."""
    cause = getattr(error, "cause", None) or error
    lines = str(cause).strip().splitlines()
    if not lines:
        return type(cause).__name__
    return lines[-1] if "Traceback (most recent call last)" in str(cause) else lines[0]
