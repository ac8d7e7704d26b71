"""The handle on a call that runs in the background."""

import math
from collections.abc import Generator
from typing import Any, final

from tensorway import _native
from tensorway._runtime import executor
from tensorway._runtime.settings import Seconds, seconds


@final
class Work:
    """A call of a :class:`Group` that runs in the background. Leave its tensors alone until it has
    ended. It can also be awaited::

        work = group.allreduce(gradients, async_op=True)
        ...
        work.wait()
    """

    __module__ = "tensorway"
    __slots__ = ("__weakref__", "_group", "_work")

    def __init__(self, work: _native.Work, group: object, /) -> None:
        # A group closes once nothing refers to it.
        self._work, self._group = work, group

    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._work.is_done()

    def wait(self, timeout: Seconds | None = None) -> int | None:
        """Blocks until the call has ended, and raises its error if it failed.

        If ``timeout`` or Ctrl-C ends the wait first, the call goes on.

        Returns:
            For :meth:`Group.irecv`, the rank that sent the message.
        """
        return self._work.wait(seconds("timeout", timeout), None)

    def __await__(self) -> Generator[Any, None, int | None]:
        if not self.is_completed():
            waiting = executor.run(
                lambda _, cancel: self._work.wait(None, cancel), math.inf, "groups"
            )
            yield from waiting.__await__()
        return self.wait()
