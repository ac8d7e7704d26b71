"""Registers the backend, starts its store in ``tq.init``, and ends it in ``tq.close``."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

import ray
import transfer_queue
from omegaconf import open_dict
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.managers import AsyncSimpleStorageManager, StorageManagerFactory

import tensorway.ray
from tensorway._errors import ConfigError, Error
from tensorway._runtime import process
from tensorway._runtime.settings import seconds
from tensorway._store.store import Store
from tensorway.transfer_queue._manager import HANDLE, Handle, Manager

NAME = "Tensorway"

_DEFAULTS = {"capacity": None, "nodes": None, "wait": False, "timeout": None}
_CLOSE_SECONDS = 15


def register() -> None:
    StorageManagerFactory.register(NAME)(Manager)
    StorageBootstrapProvider.register_provider(NAME)(_start)
    # That is how `save_checkpoint` knows a backend whose data would not survive a restart, and
    # must therefore be saved despite `include_storage=False`.
    AsyncSimpleStorageManager.register(Manager)
    logging.getLogger("transfer_queue.interface").addFilter(_is_not_close_warning)
    if not ray.is_initialized():
        tensorway.ray.enable()


def _is_not_close_warning(record: logging.LogRecord) -> bool:
    """``tq.close`` warns that it cannot close a backend that it does not know. `_Owner` does."""
    return f"with key {NAME} is not supported" not in str(record.msg)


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
        store = tensorway.ray.start_store(options["capacity"], nodes=options["nodes"])
    except BaseException:
        # Otherwise the next `tq.init` would find a controller, and wait for its config for ever.
        _end_the_controller()
        raise
    with open_dict(config):
        config.backend[NAME] = options | {HANDLE: Handle(store, options["wait"], timeout)}
    return _Owner(store)


def _end_the_controller() -> None:
    """``tq.close`` only asks Ray to kill it, and its name lasts a little longer."""
    transfer_queue.close()
    ends = time.monotonic() + _CLOSE_SECONDS
    with contextlib.suppress(ValueError):
        while time.monotonic() < ends:
            ray.get_actor("TransferQueueController", namespace="transfer_queue")
            time.sleep(0.01)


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
