"""Registers the backend, starts its store in ``tq.init``, and ends it in ``tq.close``."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

import ray
from omegaconf import open_dict
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.managers import StorageManagerFactory

import tensorway.ray
from tensorway._compat import transfer_queue as internals
from tensorway._errors import ConfigError, Error
from tensorway._runtime import process
from tensorway._runtime.settings import seconds
from tensorway._store.store import Store
from tensorway.transfer_queue._manager import HANDLE, Handle, Manager

NAME = "Tensorway"

_OF_THE_STORE = "capacity", "nodes", "copies", "spill"
_DEFAULTS = dict.fromkeys(_OF_THE_STORE) | {"wait": False, "timeout": None}
_CLOSE_SECONDS = 15


def register() -> None:
    StorageManagerFactory.register(NAME)(Manager)
    StorageBootstrapProvider.register_provider(NAME)(_start)
    internals.mark_as_volatile(Manager)
    internals.silence_close_warning(NAME)  # `_Owner` closes the store.
    if not ray.is_initialized():
        tensorway.ray.enable()


class _Owner:
    """TransferQueue holds this from ``tq.init`` until ``tq.close``, and the store ends with it.

    A manager's `close` would not do: each `StreamingDataset` makes and closes one of its own.
    """

    def __init__(self, store: Store) -> None:
        # At exit Ray ends the units, perhaps before this could reach them.
        weakref.finalize(self, _close, store, os.getpid()).atexit = False


def _close(store: Store, owner: int) -> None:
    if os.getpid() == owner:
        try:
            store.close(timeout=_CLOSE_SECONDS)
        except Error as error:
            process.logger.warning("a unit may keep its memory until this job ends: %s", error)


def _start(config: Any) -> _Owner:
    try:
        options = _options(config.backend.get(NAME))
        timeout = seconds("timeout", options["timeout"])
        store = tensorway.ray.start_store(**{name: options[name] for name in _OF_THE_STORE})
    except BaseException:
        # Otherwise the next `tq.init` would find a controller, and wait for its config for ever.
        internals.end_controller(_CLOSE_SECONDS)
        raise
    with open_dict(config):
        config.backend[NAME] = options | {HANDLE: Handle(store, options["wait"], timeout)}
    return _Owner(store)


def _options(given: object) -> dict[str, Any]:
    given = {} if given is None else given
    known = ", ".join(_DEFAULTS)
    if not isinstance(given, Mapping):
        raise ConfigError(f"backend.{NAME} is {given!r}, but must be a mapping with any of {known}")
    # The config that an earlier `tq.init` returned has that run's handle.
    options = _DEFAULTS | {name: given[name] for name in given if name != HANDLE}
    for name in options.keys() - _DEFAULTS.keys():
        raise ConfigError(f"backend.{NAME} has no option {name!r}; its options are {known}")
    if not isinstance(options["wait"], bool):
        raise ConfigError(f"backend.{NAME}.wait is {options['wait']!r}, but must be true or false")
    return options
