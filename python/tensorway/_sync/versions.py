"""Numbered versions of one value."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, Self, final

from tensorway import _process, _threads
from tensorway._errors import ConfigError, DeadlineError, Error, ReleasedError
from tensorway._reading import cast_of
from tensorway._ref import Ref
from tensorway._settings import Seconds, seconds
from tensorway._sync import board
from tensorway._sync.board import Board, Limit, is_writable
from tensorway._transfer import fetch, put


@final
class Versions:
    """Publishes numbered versions of a value. Pickle it, and any process can follow them.

        versions = tw.Versions()                       # in the trainer
        versions.publish(model.state_dict())

        version, _ = versions.get(out=model.state_dict(), after=version)   # in a replica

    Args:
        keep: How many of the latest versions stay live. More than one lets a replica finish
            although the trainer has published again.
        label: A name for errors and :func:`stats`.
    """

    __module__ = "tensorway"

    def __init__(self, *, keep: int = 1, label: str = "versions") -> None:
        if operator.index(keep) < 1:
            raise ConfigError(f"keep is {keep}, but must be at least 1")
        self._keep, self._lock = keep, threading.Lock()
        self._live: list[tuple[int, Ref]] = []
        self._board: Board | None = Board(None, label)
        self._ref = self._board.ref

    def publish(self, value: object, *, version: int | None = None, copy: bool = True) -> int:
        """Makes `value` the latest version, and releases the one that is no longer kept.

        Only the process that made this object can publish.

        Args:
            value: What :func:`put` takes, or a `Ref`, such as a merged one.
            version: Its number, which must be higher than the last. By default the next, from 0.
            copy: As for :func:`put`. Release a lent version before you write its tensors.

        Returns:
            Its number.
        """
        if not is_writable(self._board):
            raise ConfigError("only the process that made a Versions can publish, until it closes")
        with self._lock:
            last = self._live[-1][0] if self._live else None
            number = (
                operator.index(version) if version is not None else 0 if last is None else last + 1
            )
            if last is not None and number <= last:
                raise ConfigError(f"version is {number}, but {last} has been published already")
            if isinstance(value, list | tuple) and value and all(type(v) is Ref for v in value):
                raise TypeError("publish takes one Ref, not a list of them; see tensorway.merge")
            if not isinstance(value, Ref):
                value = put(value, copy=copy, label=f"{self._ref.label} {number}")
            self._board.write((number, value))
            live = [*self._live, (number, value)]
            self._live = live[-self._keep :]
            kept = {ticket for _, ref in self._live for ticket in ref._tickets}
        _release([ref for _, ref in live[: -self._keep]], kept)
        return number

    def latest(
        self, *, after: int | None = None, timeout: Seconds | None = None
    ) -> tuple[int, Ref]:
        """The latest version's number and its ref. Waits for the first, or one past `after`."""
        return self._latest(after, Limit(seconds("timeout", timeout)))

    def _latest(self, after: int | None, limit: Limit) -> tuple[int, Ref]:
        latest: tuple[int, Ref] = board.read(
            self._ref,
            lambda latest: latest is not None and (after is None or latest[0] > after),
            "the first version" if after is None else f"a version after {after}",
            limit,
        )
        return latest

    def get(
        self,
        *,
        out: object = None,
        after: int | None = None,
        timeout: Seconds | None = None,
        done: bool = False,
        device: object = None,
        dtype: object = None,
        relay: bool = False,
    ) -> tuple[int, Any]:
        """The number of the :meth:`latest` version and its value, all of that one version.

        If the version is released in mid-read, this starts again on the newer one. `out`, `done`,
        `dtype`, `device` and `relay` are as for :func:`tensorway.get`.

        Raises:
            Error: If its ``out_touched`` is true, `out` may hold a mix of versions.
        """
        get = functools.partial(fetch, device=device, dtype=cast_of(dtype), relay=relay)
        return self._get(get, out, after, done, Limit(seconds("timeout", timeout)))

    async def get_async(
        self,
        *,
        out: object = None,
        after: int | None = None,
        timeout: Seconds | None = None,
        done: bool = False,
        device: object = None,
        dtype: object = None,
        relay: bool = False,
    ) -> tuple[int, Any]:
        """Like :meth:`get`, without blocking the event loop."""
        get = functools.partial(fetch, device=device, dtype=cast_of(dtype), relay=relay)
        return await _threads.run(
            lambda left, cancel: self._get(get, out, after, done, Limit(left, cancel)),
            Limit(seconds("timeout", timeout)).timeout,
            "versions",
        )

    def _get(
        self, get: Callable[..., Any], out: object, after: int | None, done: bool, limit: Limit
    ) -> tuple[int, Any]:
        touched, missed = False, 0
        try:
            while True:
                number, ref = self._latest(after, limit)
                try:
                    return number, get(ref, out, limit.left, done, limit.cancel)
                except ReleasedError as error:
                    after, touched, missed = number, touched or error.out_touched, missed + 1
        except Error as error:
            if touched and not error.out_touched:
                error.out_touched = True
                error.args = (f"{error.args[0]}; but an earlier version was partly written to out",)
            if missed and isinstance(error, DeadlineError):
                error.add_note(f"{missed} versions were released in mid-read: raise keep=")
            raise

    def close(self) -> None:
        """Releases every version. In another process than the publisher it does nothing."""
        if is_writable(self._board):
            with self._lock:
                self._board.close()
                live, self._live, self._board = self._live, [], None
            _release([ref for _, ref in live], set())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {"_ref": self._ref, "_board": None}

    def __repr__(self) -> str:
        return f"<tensorway.Versions {self._ref._source}>"


def _release(refs: list[Ref], kept: set[Any]) -> None:
    """A frozen part of a model may be a shard of one version after another."""
    node = _process.node()
    node.release([ticket for ref in refs for ticket in ref._tickets if ticket not in kept], None)
    _process.collect_mail(node)
