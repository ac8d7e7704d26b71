"""Waits for releases on an event loop. All waits for one source share one descriptor."""

import asyncio
import contextlib
import copy
import functools
import math
import time
import weakref

from tensorway import _native
from tensorway._errors import DeadlineError, Error
from tensorway._runtime import executor, process

# The source gets this many seconds to answer, even when the timeout has run out.
_MIN_QUERY_TIME = 0.25


class _Watcher:
    """One loop's waits for the values of one source."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._opening = loop, asyncio.Lock()
        self._watch: _native.Watch | None = None
        self._waiting: dict[_native.Ticket, set[asyncio.Future[bool]]] = {}
        self._users = 0
        self._exited = False
        self.failure: Error | None = None

    async def wait(self, ticket: _native.Ticket) -> None:
        self._users += 1
        try:
            while (watch := await self._open(ticket)) and not await self._listen(watch, ticket):
                pass
        finally:
            self._users -= 1
            if not self._users:
                self._close()

    async def _open(self, ticket: _native.Ticket) -> _native.Watch | None:
        """One wait connects, and the others share what it finds."""
        async with self._opening:
            if self.failure:
                raise copy.copy(self.failure)
            if not self._watch and not self._exited:
                connect = functools.partial(process.node().watch_source, ticket)
                try:
                    self._watch = await executor.run(connect, math.inf)
                except Error as error:
                    self.failure = copy.copy(error)
                    raise
                if self._watch:
                    self._loop.add_reader(self._watch.fileno(), self._read, self._watch)
                self._exited = not self._watch
            return self._watch

    async def _listen(self, watch: _native.Watch, ticket: _native.Ticket) -> bool:
        """False if the connection broke before the release."""
        released: asyncio.Future[bool] = self._loop.create_future()
        others = self._waiting.setdefault(ticket, set())
        others.add(released)
        watch.add(ticket)
        if not watch.flush():
            self._loop.add_writer(watch.fileno(), self._write, watch)
        try:
            return await released
        finally:
            others.discard(released)
            if not others and self._waiting.get(ticket) is others:
                del self._waiting[ticket]

    def _write(self, watch: _native.Watch) -> None:
        if watch.flush():
            self._loop.remove_writer(watch.fileno())

    def _read(self, watch: _native.Watch) -> None:
        if (released := watch.released()) is None:
            self._close()
        for ticket in list(self._waiting) if released is None else released:
            for future in self._waiting.pop(ticket, ()):
                if not future.done():
                    future.set_result(released is not None)

    def _close(self) -> None:
        watch, self._watch = self._watch, None
        if watch and not self._loop.is_closed():
            self._loop.remove_reader(watch.fileno())
            self._loop.remove_writer(watch.fileno())


_watchers = weakref.WeakValueDictionary[tuple[asyncio.AbstractEventLoop, bytes], _Watcher]()


async def wait(tickets: list[_native.Ticket], timeout: float) -> None:
    """Returns once each value has been released, or its source has exited."""
    loop, ends = asyncio.get_running_loop(), time.monotonic() + timeout
    for ticket in tickets:
        if ends - time.monotonic() < _MIN_QUERY_TIME and not await _is_live(ticket):
            continue
        key = loop, ticket.source_id
        if not (watcher := _watchers.get(key)) or watcher.failure:
            watcher = _watchers[key] = _Watcher(loop)
        try:
            async with asyncio.timeout(ends - time.monotonic()):
                await watcher.wait(ticket)
        except TimeoutError:
            raise await _timed_out(ticket, timeout) from None


async def _is_live(ticket: _native.Ticket) -> bool:
    node = process.node()
    return await executor.run(
        lambda *limits: bool(node.watch(ticket, *limits)), _MIN_QUERY_TIME, sources=[ticket]
    )


async def _timed_out(ticket: _native.Ticket, timeout: float) -> DeadlineError:
    node, progress = process.node(), None
    with contextlib.suppress(DeadlineError):
        progress = await executor.run(
            lambda *_: node.progress(ticket), _MIN_QUERY_TIME, None, [ticket]
        )
    return DeadlineError(
        f"wait for the release of {ticket}: timed out after {timeout:g}s{progress or ''}"
    )
