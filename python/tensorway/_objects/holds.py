"""Keeps a value alive for as long as a ref to it may exist.

A ref holds its value in one of three ways. In its source, Python counts it. Once Ray has pickled
it, Ray counts it (see `ray_refcount`). Once it has left by any other route nobody can count it, so
the value is pinned, and lives until it is released.
"""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Sequence

from tensorway import _native
from tensorway._objects import requests
from tensorway._runtime import process
from tensorway._runtime.weak import WeakValues


class Hold:
    """Keeps one value alive from this process."""

    __slots__ = ("__weakref__", "is_forwarded", "is_pinned", "keeps", "sentinel", "ticket")

    def __init__(self, ticket: _native.Ticket | None, keeps: object) -> None:
        self.ticket = ticket
        """The value to pin. `None` if it is kept in some other way, as a published version is."""
        self.keeps = keeps
        """The object whose life keeps the value alive."""
        self.sentinel: tuple[bytes, object] | None = None
        """A Ray worker's id, and the `ObjectRef` by which Ray counts the value there."""
        self.is_pinned = self.is_forwarded = False
        _live.add(id(self), self)

    def on_pin(self) -> None:
        """Called when a ref with this hold first leaves by a route that nobody counts."""


_live = WeakValues[Hold]()


def pin(holds: Sequence[Hold]) -> None:
    if not (loose := [hold for hold in holds if not hold.is_pinned]):
        return
    if tickets := [hold.ticket for hold in loose if hold.ticket is not None]:
        requests.send(_pinning(os.urandom(16), add=True), tickets, keep=loose)
    for hold in loose:
        hold.is_pinned = True
        hold.on_pin()


def pin_while_held(holds: Sequence[Hold]) -> None:
    """Pins the values until these holds are dropped, and so for good if this process dies first."""
    fresh = [hold for hold in holds if hold.ticket and not (hold.is_forwarded or hold.is_pinned)]
    if not fresh:
        return
    name, tickets, unpinner = os.urandom(16), [], _unpinner()
    for hold in fresh:
        assert hold.ticket is not None
        tickets.append(hold.ticket)
        hold.is_forwarded = True
        unpinner.pins[weakref.ref(hold, unpinner.dropped.put)] = name, hold.ticket
    requests.send(_pinning(name, add=True), tickets, keep=fresh)


class _Unpinner:
    """A finalizer must not wait for a source, so a thread removes the pins."""

    def __init__(self) -> None:
        self.pins: dict[weakref.ref[Hold], tuple[bytes, _native.Ticket]] = {}
        self.dropped: queue.SimpleQueue[weakref.ref[Hold]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="tensorway-unpin", daemon=True).start()

    def _run(self) -> None:
        while True:
            name, ticket = self.pins.pop(self.dropped.get())
            requests.send(_pinning(name, add=False), [ticket])


_unpinner = functools.cache(_Unpinner)


def _pinning(name: bytes, add: bool) -> requests.Request:
    return functools.partial(process.node().pin, (name, add))


class _Fork(threading.local):
    """A forked child inherits every ref. Its parent holds their values until the child has exited,
    which it learns from the end of a pipe."""

    pending: tuple[int, int, list[Hold]] | None = None

    def before(self) -> None:
        holds = [hold for hold in _live.values() if not hold.is_pinned]
        try:
            self.pending = (*os.pipe(), holds) if holds else None
        except OSError:
            pin(holds)

    def in_parent(self) -> None:
        if self.pending:
            (ours, theirs, holds), self.pending = self.pending, None
            os.close(theirs)
            name = "tensorway-fork"
            threading.Thread(target=_outlive, args=(ours, holds), name=name, daemon=True).start()

    def in_child(self) -> None:
        if self.pending:
            os.close(self.pending[0])
            self.pending = None
        _live.clear()
        _unpinner.cache_clear()


def _outlive(pipe: int, holds: list[Hold]) -> None:
    os.read(pipe, 1)
    os.close(pipe)
    holds.clear()


_fork = _Fork()
os.register_at_fork(
    before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child
)
