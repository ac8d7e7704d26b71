"""What Tensorway relies on in TransferQueue beyond its documented interface for backends."""

import contextlib
import logging
import time

import ray
import transfer_queue

from tensorway._compat import find, require_names

_INTERFACE = "transfer_queue.interface"
_CONTROLLER = "TransferQueueController"
_SIMPLE_MANAGER = "transfer_queue.storage.managers:AsyncSimpleStorageManager"

require_names(
    "tensorway.transfer_queue",
    f"TransferQueue {transfer_queue.__version__}",
    "TransferQueue 0.1.11",
    [
        f"{_SIMPLE_MANAGER}.register",
        f"{_INTERFACE}:save_checkpoint/AsyncSimpleStorageManager",
        f"{_INTERFACE}:init/{_CONTROLLER}",
    ],
)


def mark_as_volatile(manager: type) -> None:
    """Has `save_checkpoint` save a backend despite ``include_storage=False``.

    It does so for data that would not survive a restart, and knows those by the default's class.
    """
    find(_SIMPLE_MANAGER).register(manager)


def silence_close_warning(backend: str) -> None:
    """``tq.close`` warns that it cannot close a backend that it does not know."""
    text = f"with key {backend} is not supported"
    logging.getLogger(_INTERFACE).addFilter(lambda record: text not in str(record.msg))


def end_controller(timeout: float) -> None:
    """``tq.close`` only asks Ray to kill the controller, and its name lasts a little longer."""
    transfer_queue.close()
    ends = time.monotonic() + timeout
    with contextlib.suppress(ValueError):
        while time.monotonic() < ends:
            ray.get_actor(_CONTROLLER, namespace="transfer_queue")
            time.sleep(0.01)
