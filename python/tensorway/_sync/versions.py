"""Numbered versions of one value."""

import functools
import operator
import time
from collections.abc import Callable
from typing import Any, Self, final

from tensorway._errors import ConfigError, DeadlineError, Error, ReleasedError
from tensorway._objects.holds import Hold
from tensorway._ref import Ref
from tensorway._runtime import executor, process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._sync.publisher import Publisher
from tensorway._sync.watch import Deadline, WatchReader, is_writable
from tensorway._transfer import count_reader, fetch
from tensorway._values.casts import cast_of

_pinned: dict[Ref, tuple[float, Hold]] = {}
"""For each watch, the hold of the last version whose ref has left as a token or a plain pickle."""


class _VersionHold(Hold):
    """Keeps the version that `reader` was last told of."""

    __slots__ = ("_watch",)

    def __init__(self, watch: Ref, reader: WatchReader) -> None:
        super().__init__(None, reader)
        self._watch = watch._unheld()

    def on_pin(self) -> None:
        """Nobody counts a pinned ref's readers, so keep it until the next pin or the timeout."""
        now = time.monotonic()
        _pinned[self._watch] = now + process.node().timeout, self
        for watch, (expires, _) in list(_pinned.items()):
            if expires < now:
                _pinned.pop(watch, None)


@final
class Versions:
    """Publishes numbered versions of a value. Pickle it, and any process can follow them.

        versions = tw.Versions()                       # in the trainer
        versions.publish(model.state_dict())

        version, _ = versions.get(out=model.state_dict(), after=version)   # in a replica

    Args:
        keep: How many of the latest versions stay live. An older one lives only while a replica
            that has been told of it is still using it.
        label: A name for errors and :func:`stats`.
        delta: Puts each value with the version before as its ``base``, and gets with ``delta``.
            A ref that is published must have been put with its own ``base``.
    """

    __module__ = "tensorway"

    def __init__(self, *, keep: int = 1, label: str = "versions", delta: bool = False) -> None:
        if operator.index(keep) < 1:
            raise ConfigError(f"keep is {keep}, but must be at least 1")
        self._publisher: Publisher | None = Publisher(keep, label, delta)
        self._ref, self._delta = self._publisher.watch.ref, delta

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
        if self._publisher is None or not is_writable(self._publisher.watch):
            raise ConfigError("only the process that made a Versions can publish, until it closes")
        if isinstance(value, list | tuple) and value and all(type(v) is Ref for v in value):
            raise TypeError("publish takes one Ref, not a list of them; see tensorway.merge")
        return self._publisher.publish(value, version, copy)

    def latest(
        self, *, after: int | None = None, timeout: Seconds | None = None
    ) -> tuple[int, Ref]:
        """The latest version's number and its ref. Waits for the first, or one past `after`.

        Unless it is lent, the version outlives later ones for as long as the ref is in use.
        """
        return self._latest(after, Deadline(seconds("timeout", timeout)))

    def _latest(self, after: int | None, limit: Deadline) -> tuple[int, Ref]:
        reader = WatchReader(self._ref)
        number, ref = reader.wait_for(
            lambda latest: latest is not None and (after is None or latest[0] > after),
            "the first version" if after is None else f"a version after {after}",
            limit,
        )
        ref._value.holds = (_VersionHold(self._ref, reader),)
        return number, ref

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

        If a lent version is released in mid-read, this starts again on the newer one. `out`,
        `done`, `dtype`, `device` and `relay` are as for :func:`tensorway.get`.

        Raises:
            Error: If its ``out_touched`` is true, `out` may hold a mix of versions.
        """
        get = functools.partial(
            fetch, device=device, dtype=cast_of(dtype), relay=relay, delta=self._delta
        )
        return _finish(*self._get(get, out, after, Deadline(seconds("timeout", timeout))), done)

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
        get = functools.partial(
            fetch, device=device, dtype=cast_of(dtype), relay=relay, delta=self._delta
        )
        got = await executor.run(
            lambda left, cancel: self._get(get, out, after, Deadline(left, cancel)),
            Deadline(seconds("timeout", timeout)).timeout,
            (self._ref, after),
            self._ref._tickets,
        )
        return _finish(*got, done)

    def _get(
        self, get: Callable[..., Any], out: object, after: int | None, limit: Deadline
    ) -> tuple[int, Ref, Any]:
        touched, missed = False, 0
        try:
            while True:
                number, ref = self._latest(after, limit)
                try:
                    return number, ref._unheld(), get(ref, out, limit.left, False, limit.cancel)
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
        if self._publisher is not None and is_writable(self._publisher.watch):
            publisher, self._publisher = self._publisher, None
            publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {"_ref": self._ref, "_publisher": None, "_delta": self._delta}

    def __repr__(self) -> str:
        return f"<tensorway.Versions {self._ref._source}>"


def _finish(number: int, ref: Ref, value: Any, done: bool) -> tuple[int, Any]:
    if done:
        count_reader(ref)
    return number, value
