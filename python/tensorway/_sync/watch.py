"""A watch channel: one process writes a small state, and any other reads it or awaits a change.

The state is the metadata of a value with no tensors. It comes with a ref to a second, empty value,
which the writer releases when the state changes. So readers wait for a change with `wait`.
"""

import os
import time
from collections.abc import Callable
from typing import Any, TypeGuard

from tensorway import _native
from tensorway._errors import DeadlineError, ReleasedError
from tensorway._plan.unpack import unpack
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._transfer import put
from tensorway._values.pack import pack


class Deadline:
    """The one timeout that the steps of a call share."""

    def __init__(self, timeout: float | None, cancel: _native.Cancel | None = None) -> None:
        self.timeout = process.node().timeout if timeout is None else timeout
        self.cancel = cancel
        self._ends = time.monotonic() + self.timeout

    @property
    def left(self) -> float:
        return max(0, self._ends - time.monotonic())


class WatchWriter:
    """The writer's side."""

    def __init__(self, state: object, label: str) -> None:
        self._label, self.pid = label, os.getpid()
        self._changed: Ref | None = None
        self.ref = put(None, label=label)
        self.write(state)

    def write(self, state: object, keep: object = None) -> _native.Kept:
        """`keep` lives as long as this state is the latest, or the last that some reader has read.

        The result is true for that long. Refs in `state` should be unheld, or they will be pinned.
        """
        changed = put(None, label=self._label)
        meta = pack((state, changed._unheld()), lend=False)[0]
        kept = process.node().amend(self.ref._tickets[0], meta, (keep, changed))
        old, self._changed = self._changed, changed
        if old is not None:
            old.release()
        return kept

    def close(self) -> None:
        self.ref.release()
        if self._changed is not None:
            self._changed.release()


def is_writable(watch: WatchWriter | None) -> TypeGuard[WatchWriter]:
    """A forked child inherits the writer, but may not use it. A pickled handle has none."""
    return watch is not None and watch.pid == os.getpid()


class WatchReader:
    """A reader's side. The writer can tell when it has been dropped, or its process has died."""

    def __init__(self, watch: Ref) -> None:
        self._watch = watch
        self._subscription: _native.Subscription | None = _native.Subscription(watch._tickets[0])

    def close(self) -> None:
        """A traceback may keep this object alive for long after its reader has failed."""
        self._subscription = None

    def read(self, limit: Deadline, reached: int | None = None) -> tuple[Any, Ref]:
        """The state, and the ref that is released when it changes. Tells the writer `reached`."""
        if (subscription := self._subscription) is None:
            raise ReleasedError(f"this reader of {self._watch._source} has been closed")
        # The writer gets a second to answer, even when the timeout has run out.
        meta = subscription.read(process.node(), reached, max(limit.left, 1), limit.cancel)
        state, changed = unpack(meta, [])
        return state, changed

    def wait_for(
        self,
        predicate: Callable[[Any], bool],
        awaited: str,
        limit: Deadline,
        reached: int | None = None,
    ) -> Any:
        """Waits for a state that satisfies `predicate`, and returns it."""
        while True:
            state, changed = self.read(limit, reached)
            if predicate(state):
                return state
            try:
                process.node().wait(changed._tickets, limit.left, limit.cancel)
            except DeadlineError:
                raise DeadlineError(
                    f"wait for {awaited} of {self._watch._source}: timed out after "
                    f"{limit.timeout:g}s"
                ) from None
