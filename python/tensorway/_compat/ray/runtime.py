"""Ray's setup hooks, its key-value store, and what it knows of this process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray

from tensorway._compat import find
from tensorway._compat.ray.hooks import KV, SHUTDOWN_LOCK
from tensorway._compat.ray.pickling import is_driver

_NAMESPACE = "tensorway"
EXPORTED_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
"""The variable in which Ray hands a setup hook to workers."""


def set_key(key: str, value: bytes) -> None:
    find(f"{KV}:_internal_kv_put")(key, value, namespace=_NAMESPACE)


def get_key(key: str) -> bytes | None:
    value: bytes | None = find(f"{KV}:_internal_kv_get")(key, namespace=_NAMESPACE)
    return value


def delete_key(key: str) -> None:
    find(f"{KV}:_internal_kv_del")(key, namespace=_NAMESPACE)


def is_caller(actor: Any) -> bool:
    """Whether this process is that actor."""
    context = ray.get_runtime_context()
    is_actor = not is_driver() and context.get_actor_id() is not None
    return bool(is_actor and context.current_actor == actor)


@contextlib.contextmanager
def connection() -> Iterator[str | None]:
    """Gives this worker's id, or ``None`` after ``ray.shutdown``, which waits for the block to end.

    A thread that called Ray while another shut it down would crash the process, or start Ray anew.
    """
    with find(SHUTDOWN_LOCK):
        yield ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None
