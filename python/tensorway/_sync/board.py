"""A notice that one process rewrites, and that any other can read or wait on.

The notice is a value with no tensors. Beside its text it names another, which is released when the
text changes: to wait for news is to wait for that release.
"""

import os
import time
from collections.abc import Callable
from typing import Any, TypeGuard

from tensorway import _native, _process
from tensorway._errors import DeadlineError
from tensorway._ref import Ref
from tensorway._transfer import put
from tensorway._values.pack import pack
from tensorway._values.unpack import unpack


class Limit:
    """The time of a call that has several steps."""

    def __init__(self, timeout: float | None, cancel: _native.Cancel | None = None) -> None:
        self.timeout = _process.node().timeout if timeout is None else timeout
        self.cancel = cancel
        self._ends = time.monotonic() + self.timeout

    @property
    def left(self) -> float:
        return max(0, self._ends - time.monotonic())


class Board:
    """The writer's side."""

    def __init__(self, text: object, label: str) -> None:
        self._label, self.pid = label, os.getpid()
        self._news: Ref | None = None
        self.ref = put(None, label=label)
        self.write(text)

    def write(self, text: object, keep: object = None) -> _native.Kept:
        """`keep` lives as long as this text is the latest, or the last that some reader has read.

        The result is true for that long. Refs in `text` should be unheld, or they will be pinned.
        """
        news = put(None, label=self._label)
        meta = pack((text, news._unheld()), lend=False)[0]
        kept = _process.node().amend(self.ref._tickets[0], meta, (keep, news))
        old, self._news = self._news, news
        if old is not None:
            old.release()
        return kept

    def close(self) -> None:
        self.ref.release()
        if self._news is not None:
            self._news.release()


def is_writable(board: Board | None) -> TypeGuard[Board]:
    """A pickle leaves the board behind, but a fork does not."""
    return board is not None and board.pid == os.getpid()


class Reader:
    """A reader's side. The writer can tell when it has been dropped, or its process has died."""

    def __init__(self, board: Ref) -> None:
        self._board = board
        self._subscription = _native.Subscription(board._tickets[0])

    def close(self) -> None:
        """A traceback may keep this object alive for long after its reader has failed."""
        del self._subscription

    def read(self, limit: Limit, reached: int | None = None) -> tuple[Any, Ref]:
        """The text, and the value that is released when it changes. Tells the writer `reached`."""
        # A moment to ask is allowed even when no time is left to wait.
        meta = self._subscription.read(_process.node(), reached, max(limit.left, 1), limit.cancel)
        text, news = unpack(meta, [])
        return text, news

    def wait_for(
        self, will_do: Callable[[Any], bool], awaited: str, limit: Limit, reached: int | None = None
    ) -> Any:
        """The first text that will do."""
        while True:
            text, news = self.read(limit, reached)
            if will_do(text):
                return text
            try:
                _process.node().wait(news._tickets, limit.left, limit.cancel)
            except DeadlineError:
                raise DeadlineError(
                    f"wait for {awaited} of {self._board._source}: timed out after "
                    f"{limit.timeout:g}s"
                ) from None
