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
from tensorway._transfer import fetch, put
from tensorway._values.pack import pack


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
        self._news = put(None, label=label)
        self.ref = put((text, self._news), label=label)

    def write(self, text: object) -> None:
        news = put(None, label=self._label)
        try:
            _process.node().amend(self.ref._tickets[0], pack((text, news), lend=False)[0])
            news, self._news = self._news, news
        finally:
            news.release()

    def close(self) -> None:
        self.ref.release()
        self._news.release()


def is_writable(board: Board | None) -> TypeGuard[Board]:
    """A pickle leaves the board behind, but a fork does not."""
    return board is not None and board.pid == os.getpid()


def read(board: Ref, will_do: Callable[[Any], bool], awaited: str, limit: Limit) -> Any:
    """The first text that will do."""
    while True:
        # A moment to ask is allowed even when no time is left to wait.
        text, news = fetch(board, None, max(limit.left, 1), False, limit.cancel)
        if will_do(text):
            return text
        try:
            _process.node().wait(news._tickets, limit.left, limit.cancel)
        except DeadlineError:
            message = f"wait for {awaited} of {board._source}: timed out after {limit.timeout:g}s"
            raise DeadlineError(message) from None
