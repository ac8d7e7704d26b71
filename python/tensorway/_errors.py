"""The errors. Each descends from `Error` and from the built-in that fits."""

from collections.abc import Sequence
from typing import Any


class _Default:
    """The value of an attribute that an error has not been given.

    Ray raises a task's error as a new instance of a subclass, with the original as its `cause`. It
    forwards only the attributes that the class lacks, so a plain default would hide the real value.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, error: object, owner: type) -> Any:
        return getattr(getattr(error, "cause", None), self._name, self._value)


def _default(value: object) -> Any:
    """Hides the descriptor from type checkers, for which the attribute has its annotated type."""
    return _Default(value)


class Error(Exception):
    """Anything that Tensorway raises."""

    out_touched: bool = _default(False)
    """Whether the failed get may have written to its ``out``."""

    keys: Sequence[str] = _default(())
    """The keys that a store does not have, or has lost."""

    ranks: Sequence[int] = _default(())
    """The ranks of a group that have gone, are late or stopped, have aborted, or disagree."""


class PeerLostError(Error, ConnectionError):
    """The other process has exited, or has left or aborted its group."""


class UnreachableError(Error, ConnectionError):
    """No allowed path leads to the other process, which may well be alive."""


class DeadlineError(Error, TimeoutError):
    """The time ran out."""


class ReleasedError(Error, LookupError):
    """The value has been released."""


class CapacityError(Error, MemoryError):
    """There is not enough memory, or there are too few descriptors or threads."""

    used: int | None = _default(None)
    """If a store was full, the bytes in it."""
    wanted: int | None = _default(None)
    """The bytes that the put needed."""
    capacity: int | None = _default(None)
    """The most that the store holds."""


class MismatchError(Error, ValueError, RuntimeError):
    """Two things disagree: a value and ``out``, a token and its checksum, or two versions."""


class ConfigError(Error, ValueError):
    """A setting, an option or an installed version is wrong."""


class UnsendableError(Error, TypeError):
    """Part of a value cannot be sent. Users know it as both of its bases."""


class MissingKeyError(Error, KeyError):
    """A store does not have a key. Users know it as both of its bases."""

    __str__ = Exception.__str__  # A KeyError's own would put the message in quotes.


_BY_KIND: dict[str, type[Error]] = {
    "PeerLost": PeerLostError,
    "Unreachable": UnreachableError,
    "Deadline": DeadlineError,
    "Released": ReleasedError,
    "Capacity": CapacityError,
    "Mismatch": MismatchError,
    "Config": ConfigError,
}

for _public in (Error, *_BY_KIND.values()):
    _public.__module__ = "tensorway"


def printable(text: str) -> str:
    """Escapes whatever could start a line or control a terminal, in text from a user or a peer."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def from_native(
    kind: str,
    message: str,
    touched: bool,
    keys: list[str],
    ranks: list[int],
    room: tuple[int, int, int] | None,
) -> Error:
    """The exception for an error of the Rust core."""
    error = (MissingKeyError if kind == "Missing" else _BY_KIND.get(kind, Error))(
        printable(message)
    )
    error.out_touched, error.ranks = touched, tuple(ranks)
    if keys:
        error.keys = keys
    if room and isinstance(error, CapacityError):
        error.used, error.wanted, error.capacity = room
    return error
