"""What a TransferQueue client calls. A sample is a key of the store, named by its global index."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from transfer_queue import StorageKeyNotFoundError
from transfer_queue.storage.managers import StorageManager

from tensorway import _native
from tensorway._errors import ConfigError, MissingKeyError
from tensorway._runtime import process
from tensorway._store import table
from tensorway._store.store import Store
from tensorway.transfer_queue import _checkpoint, _fields, _schema

HANDLE = "handle"
"""Where the backend's config has its `Handle`."""


class Handle:
    """Travels in the config. Unpickling it makes every process that attaches import the backend."""

    def __init__(self, store: Store, wait: bool, timeout: float | None) -> None:
        self.store, self.wait, self.timeout = store, wait, timeout

    def __repr__(self) -> str:
        return repr(self.store)


class MissingSampleError(MissingKeyError, StorageKeyNotFoundError):  # type: ignore[misc]
    """A sample was cleared between finding its metadata and reading it."""


class Manager(StorageManager):  # type: ignore[misc]
    """All that takes time runs on other threads, and leaves the event loop free."""

    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        self.storage_manager_id = "Tensorway"
        handle = config.get(HANDLE) if config else None
        if not isinstance(handle, Handle):
            raise ConfigError(
                "this config has no store; use the one that the first tq.init returned, "
                "which the controller's get_config also gives"
            )
        self._handle, self._store = handle, handle.store._native
        super().__init__(controller_info, config, zmq_context)

    async def put_data(
        self, data: TensorDict, metadata: Any, data_parser: Callable[[Any], Any] | None = None
    ) -> None:
        if metadata.size == 0:
            return

        def put(timeout: float | None, cancel: _native.Cancel | None) -> dict[str, Any]:
            keys = _keys(metadata, len(data.keys()))
            columns = _fields.columns(data, len(keys), data_parser)
            schema = _schema.describe(data, metadata.global_indexes)
            table.put(self._store, keys, columns, self._handle.wait, timeout, cancel)
            return schema

        schema = await table.in_background(
            self._store, put, self._handle.timeout, self._handle.wait
        )
        await self.notify_data_update(metadata.partition_ids[0], metadata.global_indexes, schema)

    async def get_data(self, metadata: Any) -> TensorDict:
        if metadata.size == 0:
            return TensorDict({}, batch_size=0)

        def get(timeout: float | None, cancel: _native.Cancel | None) -> TensorDict:
            names = metadata.field_names
            keys = _keys(metadata, len(names))
            try:
                fields = table.get(self._store, keys, names, _fields.plan, timeout, cancel)
            except MissingKeyError as error:
                missing = MissingSampleError(*error.args)
                missing.keys = error.keys
                raise missing from None
            return TensorDict(dict(zip(names, fields, strict=True)), batch_size=len(keys))

        return await table.in_background(self._store, get, self._handle.timeout)

    async def clear_data(self, metadata: Any) -> None:
        def clear(timeout: float | None, cancel: _native.Cancel | None) -> None:
            self._store.delete(process.node(), _keys(metadata, 1), timeout, cancel)

        await table.in_background(self._store, clear, self._handle.timeout)

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        await self._with_checkpoint(_checkpoint.save, checkpoint_dir)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        await self._with_checkpoint(_checkpoint.load, checkpoint_dir)

    async def _with_checkpoint(self, work: Callable[..., None], folder: str) -> None:
        """The timeout holds for each call on the store, and not for all of them together."""
        timeout = self._handle.timeout
        await table.in_background(
            self._store,
            lambda _, cancel: work(self._store, Path(folder), timeout, cancel),
            math.inf,
        )


def _keys(metadata: Any, fields: int) -> list[str]:
    _native.Store.check_batch(metadata.size, fields)
    return list(map(str, metadata.global_indexes))
