"""Sends releases, pins and the like. A slow source gets them from a background thread."""

import os
import threading
from collections.abc import Callable
from typing import TypeAlias

from tensorway import _native
from tensorway._errors import DeadlineError, Error
from tensorway._runtime import process

Request: TypeAlias = Callable[[list[_native.Ticket], float | None], None]
"""Takes tickets and a timeout. Sending it twice must do no harm."""

_FOREGROUND_TIMEOUT = 0.5
"""How long the caller waits. A source that is running answers well within this."""

_queues: dict[bytes, list[tuple[Request, list[_native.Ticket], object]]] = {}
"""The requests that are left for each source that has been slow."""
_lock = threading.Lock()


def send(request: Request, tickets: list[_native.Ticket], keep: object = None) -> None:
    """Returns once the sources have answered, or else goes on in the background, holding `keep`."""
    prompt, slow = tickets, []
    if _queues:
        behind = set(_queues)
        prompt = [ticket for ticket in tickets if ticket.source_id not in behind]
        slow = [ticket for ticket in tickets if ticket.source_id in behind]
    try:
        request(prompt, _FOREGROUND_TIMEOUT)
    except Error:
        slow = tickets
    by_source: dict[bytes, list[_native.Ticket]] = {}
    for ticket in slow:
        by_source.setdefault(ticket.source_id, []).append(ticket)
    for source, its in by_source.items():
        with _lock:
            if source not in _queues:
                name = "tensorway-requests"
                threading.Thread(target=_drain, args=(source,), name=name, daemon=True).start()
            _queues.setdefault(source, []).append((request, its, keep))
    process.collect_mail(process.node())


def _drain(source: bytes) -> None:
    while True:
        with _lock:
            if not _queues[source]:
                del _queues[source]
                return
            request, tickets, _ = _queues[source][0]
        try:
            request(tickets, max(process.node().timeout, _FOREGROUND_TIMEOUT))
        except DeadlineError:
            continue  # The source is frozen, and still holds the values.
        except Error as error:
            process.logger.warning("%s", error)
        with _lock:
            del _queues[source][0]


def _forget() -> None:
    global _queues, _lock
    _queues, _lock = {}, threading.Lock()


os.register_at_fork(after_in_child=_forget)
