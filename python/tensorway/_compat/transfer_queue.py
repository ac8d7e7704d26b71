"""What Tensorway relies on in TransferQueue beyond its documented interface for backends."""

import contextlib
import logging
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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
        f"{_INTERFACE}:_CONTROLLER_FILE",
        "transfer_queue.metadata:BatchMeta._custom_backend_meta",
    ],
)

CONTROLLER_FILE: str = find(f"{_INTERFACE}:_CONTROLLER_FILE")
"""Where a checkpoint has the controller's state."""


def backend_meta(metadata: Any) -> list[dict[str, int]]:
    """For each sample of a `BatchMeta`, what the backend has noted of each field."""
    samples: list[dict[str, int]] = metadata._custom_backend_meta
    return samples


@contextlib.contextmanager
def controller_saver(controller: Any, path: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that has the controller write its state to `path` anew, if that exists."""
    if not path.exists():
        yield lambda: None
        return
    with contextlib.closing(transfer_queue.TransferQueueClient("checkpoint", controller)) as client:
        yield lambda: client.save_controller_checkpoint(str(path))


def read_partitions(path: Path) -> dict[int, str]:
    """The partition of each sample in a controller's state. It reads what the controller will."""
    state = pickle.loads(path.read_bytes())
    indexes = state["index_manager"]
    _ = state["controller_id"], state["partitions"], state["sampler"]
    _ = indexes["reusable_indexes"], indexes["global_index_counter"], indexes["allocated_indexes"]
    return {index: name for name, its in indexes["partition_to_indexes"].items() for index in its}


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
