"""Fetches a task's argument while its actor is still busy with earlier tasks.

This only saves time. A task that finds no transfer under way fetches its argument itself, so
neither a late hint nor a frozen source ahead in the queue can hold it up.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any

from tensorway._compat.ray import rdt
from tensorway._errors import DeadlineError, Error
from tensorway._runtime import process
from tensorway._transfer import fetch
from tensorway.ray._rdt import source

SMALLEST = 1 << 20
"""A smaller value arrives in less time than Ray needs for the task that carries a hint."""
_MOST_AHEAD = 2
"""Each copy that waits for its task takes memory, and one is enough to keep an actor busy."""
_SWEEP_SECONDS = 1

_lock = threading.Lock()
_copies: dict[bytes, deque[Future[list[Any]]]] = {}
_queue: deque[tuple[bytes, Future[list[Any]]]] = deque()
_queued = threading.Condition(_lock)
_already_read: deque[bytes] = deque(maxlen=256)
"""The latest values that a task read before its hint came."""
_is_running = False
_swept = 0.0


def time_limit() -> float:
    return min(process.node().timeout, rdt.fetch_timeout())


def hint(actor: object, ticket: bytes) -> None:
    """Runs in an actor that has been sent a task with this value as an argument."""
    global _is_running
    with _lock:
        if ticket in _already_read:
            _already_read.remove(ticket)
            return
        copy: Future[list[Any]] = Future()
        _copies.setdefault(ticket, deque()).append(copy)
        _queue.append((ticket, copy))
        _queued.notify()
        if not _is_running:
            threading.Thread(None, _run, "tensorway-prefetch", daemon=True).start()
            _is_running = True


def take(ticket: bytes) -> list[Any] | None:
    """A copy that has arrived or is arriving, which is then the caller's alone."""
    with _lock:
        copies = _copies.get(ticket)
        if not copies:
            _already_read.append(ticket)
            return None
        copy = copies.popleft()
        if not copies:
            del _copies[ticket]
        _queued.notify()
    # An earlier failure, such as a full pool, may have passed.
    if copy.cancel() or (copy.done() and copy.exception()):
        return None
    tensors = copy.result()
    return tensors if _are_on_current_devices(tensors) else None


def _are_on_current_devices(tensors: list[Any]) -> bool:
    """The current device is a setting of each thread, and only the task's counts."""
    from tensorway._devices.memory import destination

    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    return all(device == destination(f"torch:{device.type}") for device in devices)


def _run() -> None:
    while True:
        with _lock:
            _queued.wait_for(_may_fetch, _SWEEP_SECONDS if _copies else None)
        _fetch_next()
        _sweep()


def _may_fetch() -> bool:
    """Call with the lock."""
    while _queue and _queue[0][1].cancelled():
        _queue.popleft()
    return bool(_queue) and sum(copy.done() for it in _copies.values() for copy in it) < _MOST_AHEAD


def _fetch_next() -> None:
    with _lock:
        if not _may_fetch():
            return
        ticket, copy = _queue.popleft()
    if copy.set_running_or_notify_cancel():
        try:
            copy.set_result(fetch(source.ref_of(ticket), None, time_limit(), False, None))
        except Exception as error:
            copy.set_exception(error)


def _sweep() -> None:
    """Drops the copies of released values, whose tasks were cancelled or failed unstarted."""
    global _swept
    if time.monotonic() < _swept + _SWEEP_SECONDS:
        return
    with _lock:
        fetched = [ticket for ticket, copies in _copies.items() if copies[0].done()]
    for ticket in fetched:
        if _has_gone(ticket):
            with _lock:
                for copy in _copies.pop(ticket, ()):
                    copy.cancel()
    _swept = time.monotonic()


def _has_gone(ticket: bytes) -> bool:
    try:
        source.ref_of(ticket).wait(0)
    except Error as error:
        return not isinstance(error, DeadlineError)
    return True
