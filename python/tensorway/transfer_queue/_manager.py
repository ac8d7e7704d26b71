"""What a TransferQueue client calls. A sample is a key of the store."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tensordict import TensorDict
from transfer_queue import StorageKeyNotFoundError
from transfer_queue.storage.managers import StorageManager

from tensorway import _native
from tensorway._compat import transfer_queue as internals
from tensorway._errors import ConfigError, Error, MismatchError, MissingKeyError
from tensorway._runtime import process
from tensorway._store import table
from tensorway._store.store import Store
from tensorway.transfer_queue import _checkpoint, _fields, _keys, _schema

_T = TypeVar("_T")

_ANY_TIME = (1 << 64) - 1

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

        def put(timeout: float | None, cancel: _native.Cancel | None) -> tuple[dict[str, Any], int]:
            keys = _keys_of(metadata, len(data.keys()))
            columns = _fields.columns(data, len(keys), data_parser)
            schema = _schema.describe(data, metadata.global_indexes)
            return schema, table.put(self._store, keys, columns, self._handle.wait, timeout, cancel)

        schema, time = await self._run(put, self._handle.timeout, self._handle.wait)
        # Every lookup will carry the time of this put, by which a get knows the sample from a later
        # one at its index.
        times, indexes = dict.fromkeys(schema, time), metadata.global_indexes
        for sample in internals.backend_meta(metadata):
            sample.update(times)
        await self.notify_data_update(
            metadata.partition_ids[0], indexes, schema, dict.fromkeys(indexes, times)
        )

    async def get_data(self, metadata: Any) -> TensorDict:
        if metadata.size == 0:
            return TensorDict({}, batch_size=0)

        def get(timeout: float | None, cancel: _native.Cancel | None) -> TensorDict:
            names = metadata.field_names
            keys, samples = _keys_of(metadata, len(names)), internals.backend_meta(metadata)
            times = [max(sample.values()) if sample else _ANY_TIME for sample in samples]
            try:
                fields = table.get(
                    self._store, keys, names, _fields.plan, timeout, cancel, "cpu", times, "columns"
                )
            except MissingKeyError as error:
                missing = MissingSampleError(*error.args)
                missing.keys = error.keys
                raise missing from None
            return TensorDict(dict(zip(names, fields, strict=True)), batch_size=len(keys))

        return await self._run(get, self._handle.timeout)

    async def clear_data(self, metadata: Any) -> None:
        def clear(timeout: float | None, cancel: _native.Cancel | None) -> None:
            self._store.delete(process.node(), _keys_of(metadata, 1), timeout, cancel)

        await self._run(clear, self._handle.timeout)

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The timeout holds for each call on the store, and not for all of them together."""
        folder, timeout = Path(checkpoint_dir), self._handle.timeout
        state = folder / internals.CONTROLLER_FILE

        def save(_: float | None, cancel: _native.Cancel | None) -> None:
            # TransferQueue has saved the controller already, and writers have gone on since. So
            # that is done again, at the moment of the snapshot.
            with internals.controller_saver(self.controller_info, state) as save_controller:
                snapshot = self._store.snapshot(process.node(), save_controller, timeout, cancel)
            with contextlib.closing(snapshot):
                _checkpoint.save(snapshot, folder, timeout, cancel)

        await self._run(save, math.inf)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        folder, timeout = Path(checkpoint_dir), self._handle.timeout

        def load(_: float | None, cancel: _native.Cancel | None) -> None:
            _checkpoint.load(self._store, folder, _partitions(folder), timeout, cancel)

        await self._run(load, math.inf)

    async def _run(self, call: table.Call[_T], timeout: float | None, waits: bool = False) -> _T:
        try:
            return await table.in_background(self._store, call, timeout, waits)
        except Error as error:
            _keys.by_index(error)
            raise


def _keys_of(metadata: Any, fields: int) -> list[str]:
    _native.Store.check_batch(metadata.size, fields)
    return _keys.of_samples(metadata.global_indexes, metadata.partition_ids)


def _partitions(folder: Path) -> dict[int, str] | None:
    """Reads the controller's file. If it failed only later, the store would be replaced already."""
    path = folder / internals.CONTROLLER_FILE
    try:
        return internals.read_partitions(path) if path.exists() else None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Unpickling may raise anything.
        why = f"{type(error).__name__}: {error}"
        raise MismatchError(f"the checkpoint is damaged: {path} cannot be read: {why}") from error
