"""This process's node, made on first use and made afresh in a forked child."""

import logging
import os
import threading
from collections.abc import Callable

from tensorway import _native
from tensorway._compat.ray import actor
from tensorway._errors import printable
from tensorway._runtime import shutdown

logger = logging.getLogger("tensorway")

settings: dict[str, str] = {}
"""What `configure` has been given, as text."""

_node: _native.Node | None = None
_lock = threading.RLock()
_on_start: list[Callable[[], None]] = []
_is_named = False

_LEVELS = {"OFF": 60, "ERROR": 40, "WARN": 30, "INFO": 20, "DEBUG": 10, "TRACE": 10}


def node() -> _native.Node:
    global _is_named
    found = _node or change({})
    if not _is_named and actor.exists():
        if name := actor.name():
            found.name_actor(name)
        _is_named = True
    return found


def when_started(then: Callable[[], None]) -> None:
    """Calls `then` once this process has a node, and never in a forked child."""
    with _lock:
        if _node is None:
            _on_start.append(then)
        else:
            then()


def change(new: dict[str, str]) -> _native.Node:
    """Applies settings, all or none."""
    global _node
    with _lock:
        if _node is None:
            made = _native.Node(settings | new)
            name = "tensorway-mail"
            threading.Thread(target=_read_mail, args=(made,), name=name, daemon=True).start()
            _node = made
        else:
            _node.configure(new)
        settings.update(new)
        _set_up_logging(_node)
        collect_mail(_node)
        while _on_start:
            _on_start.pop()()
        return _node


def _set_up_logging(node: _native.Node) -> None:
    if node.log_level is not None:
        logger.setLevel(_LEVELS[node.log_level])
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("tensorway %(levelname)s: %(message)s"))
            logger.addHandler(handler)
    node.log_debug(logger.isEnabledFor(logging.DEBUG))


def collect_mail(node: _native.Node) -> None:
    """Rust threads never take the GIL, so they queue log records, and tensors to drop here."""
    if mail := node.collect_mail():
        for level, message in mail[0]:
            logger.log(level, "%s", printable(message))


def _read_mail(node: _native.Node) -> None:
    eventfd = node.mail_fileno()
    while os.eventfd_read(eventfd):
        collect_mail(node)


def _forget() -> None:
    global _node, _lock
    _node, _lock = None, threading.RLock()
    _on_start.clear()


os.register_at_fork(after_in_child=_forget)
shutdown.install()
