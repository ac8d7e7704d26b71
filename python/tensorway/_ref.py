"""The handle on a value."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Self, final

from tensorway import _native, _process, _threads
from tensorway._errors import DeadlineError
from tensorway._settings import Seconds, seconds


@final
class Ref:
    """Names a value made by :func:`put`. It is small, and pickles.

    Dropping a ref frees nothing. It holds its source's secret, so treat a pickled ref or a token
    like a password. As a context manager it releases the value on leaving::

        with tw.put(weights) as ref:
            ray.get([worker.load.remote(ref) for worker in workers])
    """

    __module__ = "tensorway"
    __slots__ = ("__weakref__", "_ticket")
    __iter__ = None

    def __init__(self, ticket: _native.Ticket, /) -> None:
        if not isinstance(ticket, _native.Ticket):
            raise TypeError("a Ref comes from tensorway.put or Ref.from_token")
        self._ticket = ticket

    @property
    def nbytes(self) -> int:
        """The size of the value's tensors, with tied ones counted once."""
        return self._ticket.nbytes

    @property
    def label(self) -> str | None:
        """The label given to :func:`put`."""
        return self._ticket.label

    def release(self, timeout: Seconds | None = None) -> None:
        """Releases the value, from any process. It is harmless if the value has gone already.

        Once this returns, any get of the value has all its bytes or raises `ReleasedError`.
        """
        self._call(_native.Node.release, timeout)

    def done(self, timeout: Seconds | None = None) -> None:
        """Counts one of the value's ``readers`` as finished. The last releases it."""
        self._call(_native.Node.done, timeout)

    def wait(self, timeout: Seconds | None = None) -> None:
        """Blocks until the value has been released or its source has exited.

        Raises:
            DeadlineError: ``timeout``, by default the setting of that name, ran out first.
        """
        self._call(_native.Node.wait, timeout)

    async def wait_async(self, timeout: Seconds | None = None) -> None:
        """Like :meth:`wait`, without blocking the event loop."""
        node, loop = _process.node(), asyncio.get_running_loop()
        limit = node.timeout if timeout is None else min(seconds("timeout", timeout) or 0, 1e9)
        ends, ask = time.monotonic() + limit, functools.partial(node.watch, self._ticket)
        # A moment to ask is allowed even when no time is left to wait.
        while watch := await _threads.run(ask, max(0.05, ends - time.monotonic())):
            changed = asyncio.Event()
            loop.add_reader(watch.fileno(), changed.set)
            try:
                await asyncio.wait_for(changed.wait(), ends - time.monotonic())
            except TimeoutError:
                message = f"wait for the release of {self._ticket}: timed out after {limit:g}s"
                raise DeadlineError(message) from None
            finally:
                loop.remove_reader(watch.fileno())
        _process.collect_mail(node)

    def _call(
        self,
        method: Callable[[_native.Node, _native.Ticket, float | None], None],
        timeout: Seconds | None,
    ) -> None:
        node = _process.node()
        method(node, self._ticket, seconds("timeout", timeout))
        _process.collect_mail(node)

    def to_token(self) -> str:
        """The ref as one line of URL-safe text."""
        return self._ticket.to_token()

    @classmethod
    def from_token(cls, token: str) -> Self:
        """Reads what :meth:`to_token` gave.

        Raises:
            MismatchError: The token is damaged, or of another format version.
        """
        return cls(_native.Ticket.from_token(token))

    def __reduce__(self) -> tuple[object, ...]:
        return _from_bytes, (self._ticket.to_bytes(),)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._ticket == other._ticket

    def __hash__(self) -> int:
        return hash(self._ticket)

    def __repr__(self) -> str:
        return f"<tensorway.Ref {self._ticket}>"


def _from_bytes(data: bytes) -> Ref:
    """Not a class method, whose code Ray's pickler would put into every ref."""
    return Ref(_native.Ticket.from_bytes(data))
