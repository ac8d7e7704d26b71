"""Fetches an object's leaves wherever Ray deserializes it: for a get, a task or an await."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import exceptions

from tensorway import _native
from tensorway._compat.ray import hooks, objects, rdt
from tensorway._errors import (
    CapacityError,
    ConfigError,
    DeadlineError,
    Error,
    PeerLostError,
    ReleasedError,
    UnreachableError,
)
from tensorway._ref import Ref
from tensorway._runtime import executor, process
from tensorway._transfer import fetch
from tensorway.ray import _gets
from tensorway.ray._objects import client, methods
from tensorway.ray._objects.header import FORMAT, Header
from tensorway.ray._objects.shared_arrays import make_private

_SLOWEST_NETWORK, _SLOWEST_COPY = 100e6, 500e6


@dataclass(eq=False)
class _Incoming:
    object_ref: Any
    header: Header
    origin: _native.Ticket
    """Where the leaves were put, or are lent from."""
    keep: object
    nearby: _native.Ticket | None = None
    """A copy in this node's unit."""
    leaves: list[Any] | None = None
    error: Exception | None = None


def _incoming(object_ref: Any, buffers: list[Any]) -> _Incoming:
    header = Header.read(buffers[0])
    if header.ticket:
        return _Incoming(object_ref, header, _native.Ticket.from_bytes(header.ticket), None)
    # The bytes are in Ray's store, where all readers share them. So they are lent, and copied.
    arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers[1 : 1 + header.buffers]]
    memory: list[Any] = [(array.ctypes.data, array.nbytes) for array in arrays]
    owner = process.node().put(header.meta, memory, arrays, guards=([], []), label="Ray's store")
    return _Incoming(object_ref, header, owner.ticket, owner)


class _Reading:
    """One call's values, and the time that is left for them."""

    def __init__(self, values: list[_Incoming], seconds: float, cancel: _native.Cancel | None):
        self._values, self._ends, self._cancel = values, time.monotonic() + seconds, cancel

    def _left(self) -> float:
        return max(0, self._ends - time.monotonic())

    def run(self) -> None:
        """Gives each value its leaves or its error."""
        if far := [value for value in self._values if not value.origin.is_on_this_host]:
            self._pull(far)
        # Any other may be on a dead node, which `_fetch_one` looks at first.
        batch = [value for value in self._values if value.nearby or value.origin.is_on_this_host]
        if len(batch) > 1:
            with contextlib.suppress(Exception):  # One by one, each then meets its own error.
                tickets = [value.nearby or value.origin for value in batch]
                for value, leaves in zip(batch, self._fetch(tickets), strict=True):
                    value.leaves = leaves
        for value in self._values:
            try:
                if value.leaves is None and value.error is None:
                    value.leaves = self._fetch_one(value)
            except Exception as error:
                value.error = error
            value.keep = None

    def _pull(self, values: list[_Incoming]) -> None:
        """Has this node's unit fetch them. What it has no room for is then read from its origin."""
        wanted = [(value.origin, objects.identify(value.object_ref)) for value in values]
        try:
            copies = client.current().pull(wanted, {it.header.node for it in values}, self._left())
        except DeadlineError as error:
            for value in values:
                value.error = error
            return
        for value, copy in zip(values, copies, strict=True):
            value.nearby = copy

    def _fetch(self, tickets: list[_native.Ticket]) -> list[Any]:
        """A later get would have to start again, so this one gets the time that its bytes need."""
        rates = _SLOWEST_NETWORK, _SLOWEST_COPY
        needed = sum(ticket.nbytes / rates[ticket.is_on_this_host] for ticket in tickets)
        refs, seconds = list(map(Ref, tickets)), self._left() + needed
        got: list[Any] = fetch(refs, None, seconds, False, self._cancel)
        return got

    def _fetch_one(self, value: _Incoming) -> Any:
        if value.nearby:
            with contextlib.suppress(Error):  # The unit has dropped the copy, or has died.
                return self._fetch([value.nearby])[0]
        try:
            if not value.origin.is_on_this_host:
                client.check_alive(value.header.node)
            return self._fetch([value.origin])[0]
        except (PeerLostError, UnreachableError):
            if (copy := client.find(value.origin, self._left())) is None:
                raise
            return self._fetch([copy])[0]


def _untied(leaves: list[Any]) -> list[Any]:
    """Ray gives each leaf memory of its own."""
    seen = set[int]()
    for at, leaf in enumerate(leaves):
        is_array = type(leaf) is np.ndarray
        if (address := leaf.ctypes.data if is_array else leaf.data_ptr()) in seen:
            leaves[at] = (
                leaf.copy("K")
                if is_array
                else leaf.detach().clone().requires_grad_(leaf.requires_grad)
            )
        seen.add(address)
    return leaves


class _Thread(threading.local):
    value: _Incoming | None = None
    """The one that Ray is unpickling."""


_thread = _Thread()


def rebuild(*buffers: Any) -> Any:
    """What a Ray object's pickle calls.

    It is given the header, any raw bytes, the skeleton and its buffers, and the arrays that Ray has
    stored by itself.
    """
    (*raw, skeleton, others, arrays), (value, _thread.value) = buffers, (_thread.value, None)
    if value is None:  # This is the object that has made the process import Tensorway.
        value = _incoming(None, raw)
        value.leaves = fetch(Ref(value.origin), None, None, False, None)
    if value.error:
        raise value.error
    assert value.leaves is not None
    leaves = _untied(value.leaves) if value.header.has_ties else value.leaves
    if arrays:
        fetched, private = iter(leaves), iter(make_private(list(arrays.values())))
        count = len(leaves) + len(arrays)
        leaves = [next(private if at in arrays else fetched) for at in range(count)]
    return pickle.loads(skeleton, buffers=[leaves if it is None else it for it in others])


def _rays_error(value: _Incoming) -> Exception | None:
    """Any other error is raised from the unpickling, which Ray reports in its own way."""
    error = value.error
    if isinstance(error, CapacityError):
        return exceptions.ObjectStoreFullError(str(error))
    if not isinstance(error, Error) or isinstance(error, ConfigError):
        return None
    kinds = {
        DeadlineError: exceptions.ObjectFetchTimedOutError,
        # Only its owner's death frees an object that somebody still has a ref to.
        ReleasedError: exceptions.OwnerDiedError,
    }
    return objects.lost(kinds.get(type(error), exceptions.ObjectLostError), value.object_ref, error)


class _Batch:
    """Those of one call's objects that have leaves, by their places among all of them."""

    def __init__(self, values: dict[int, _Incoming], deserialize: Callable[[int], Any]) -> None:
        self._values, self._deserialize = values, deserialize

    def _fetch(self, seconds: float, cancel: _native.Cancel | None = None) -> None:
        _Reading(list(self._values.values()), seconds, cancel).run()

    def _assemble(self) -> dict[int, Any]:
        """Each value, or Ray's error in its place."""
        values, self._values, results = self._values, {}, {}
        try:
            for at, value in values.items():
                _thread.value = value
                results[at] = _rays_error(value) or self._deserialize(at)
        finally:
            _thread.value = None
        return results

    def read(self) -> dict[int, Any]:
        self._fetch(objects.fetch_timeout())
        return self._assemble()

    async def read_async(self) -> dict[int, Any]:
        sources = [value.origin for value in self._values.values()]
        await executor.run(self._fetch, objects.fetch_timeout(), sources=sources)
        return self._assemble()

    def read_for_get(self, get: _gets.Get) -> dict[int, Any]:
        if get.timeout is None:
            return self.read()
        self._fetch(max(get.started + get.timeout - time.monotonic(), _gets.POLL_SECONDS))
        for error in (value.error for value in self._values.values()):
            if isinstance(error, DeadlineError):
                raise exceptions.GetTimeoutError(f"Get timed out: {error}") from error
        return self._assemble()


def _deserialize(
    original: Callable[..., list[Any]],
    worker: Any,
    stored: list[Any],
    object_refs: list[Any],
    rdt_objects: dict[str, list[Any]] | None = None,
) -> list[Any]:
    ours = [at for at, (_, kind, _) in enumerate(stored) if kind and kind.startswith(FORMAT)]
    if not ours:
        return original(worker, stored, object_refs, rdt_objects)

    def deserialize(*places: int) -> list[Any]:
        refs = [object_refs[at] for at in places]
        return original(worker, [stored[at] for at in places], refs, rdt_objects)

    values = {at: _incoming(object_refs[at], objects.buffers_of(stored[at][0])) for at in ours}
    batch = _Batch(values, lambda at: deserialize(at)[0])
    if rdt_objects is not None:
        results = batch.read_for_get(_gets.current())
    elif len(stored) == 1 and rdt.is_awaited(object_refs[0]):
        return [_gets.Awaited(lambda: batch.read()[0])]
    elif methods.takes_pending:
        results = {at: methods.Pending(batch, at) for at in ours}
    else:
        results = batch.read()
    others = iter(deserialize(*(at for at in range(len(stored)) if at not in results)))
    return [results[at] if at in results else next(others) for at in range(len(stored))]


def install() -> None:
    _gets.install()
    methods.install()
    hooks.wrap("deserialize", _deserialize)
