"""The checkpoint engine. Each sync is a new stream, so no group outlives a replica."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine

from tensorway._errors import ConfigError, DeadlineError, Error
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._sync.buckets import Bucket, BucketReader, BucketSender
from tensorway._sync.watch import Deadline
from tensorway._transfer import get, put
from tensorway.verl._deltas import Key, Received, Sent
from tensorway.verl._options import Options

_Weight = tuple[str, torch.Tensor]


class Engine(CheckpointEngine):  # type: ignore[misc]
    """verl makes one in each trainer rank and each rollout worker, and calls these methods.

    Args:
        bucket_size: The bytes of a bucket. The trainer and each worker hold two at a time.
        is_master: True on the one trainer rank that sends.
        options: Those of ``engine_kwargs.tensorway``.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self.bucket_size, self.is_master = bucket_size, is_master
        self._options = Options.parse(options)
        self._sender: BucketSender | None = None
        self._readers = 0
        self._sent = Sent()
        self._reader: BucketReader | None = None
        self._received = Received()
        self._loading: Ref | None = None
        """Released when the rollout has loaded the latest sync's weights, or has failed to."""
        # With one thread, what an abandoned sync still fetches cannot overwrite a later one's.
        self._thread = ThreadPoolExecutor(1, "tensorway-verl")

    def prepare(self) -> dict[str, Any]:
        if self.is_master:
            self.finalize()  # verl skips it after a sync that has failed.
            self._sender = BucketSender("verl weights")
        stream = None if self._sender is None else self._sender.ref
        return {"stream": stream, "loading": self._loading, "timeout": self._options.limit}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        streams = [each["stream"] for each in metadata if each["stream"] is not None]
        if len(streams) != 1:
            raise ConfigError(f"one trainer rank must have is_master=True, but {len(streams)} do")
        # When a replica dies, verl raises while the others are still loading. A rollout cannot
        # load twice at once, so the next sync waits for them here.
        for each in metadata:
            if each["loading"] is not None:
                _wait_for_loading(each["loading"], each["timeout"])
        return (
            {"readers": [rollout_world_size] * actor_wg_world_size},
            {"stream": streams * rollout_world_size},
        )

    def init_process_group(self, readers: int = 0, stream: Ref | None = None) -> None:
        self._readers = readers
        if stream is not None:
            self.finalize()
            # From here on the sender sees this worker's death, and need not wait for a timeout.
            self._reader = BucketReader(stream)
            self._reader.join(self._options.limit)

    def finalize(self) -> None:
        sender, reader, self._sender, self._reader = self._sender, self._reader, None, None
        if sender is not None:
            sender.watch.close()
        if reader is not None:
            reader.close()

    async def send_weights(
        self, weights: Iterable[_Weight], global_steps: int | None = None
    ) -> dict[str, float]:
        """Returns the sync's metrics. A worker that fails is left to report that itself."""
        weights = iter(weights)
        try:
            return self._send(weights) if self.is_master and self._readers else {}
        finally:
            # The iterator gathers each weight from all ranks, so every rank must run it to its end.
            for _ in weights:
                pass

    def _send(self, weights: Iterator[_Weight]) -> dict[str, float]:
        if (sender := self._sender) is None:
            raise ConfigError("send_weights needs a prepare and an init_process_group before it")
        options, started, nbytes, is_whole = self._options, time.monotonic(), 0, False

        def pairs() -> Iterator[tuple[str | Key, torch.Tensor]]:
            nonlocal nbytes, is_whole
            for name, weight in weights:
                tensor = options.cast(name, weight.detach())
                nbytes += tensor.nbytes
                yield (
                    Key(name, tuple(tensor.shape), tensor.dtype) if options.delta else name,
                    tensor,
                )
            is_whole = True

        self._sender, store = None, self._sent.store if options.delta else None
        try:
            sender.send(pairs(), self._readers, self.bucket_size, options.limit, store)
        except Error as error:
            if not sender.readers.has_raised:
                raise
            process.logger.warning("%s", error)
        finally:
            self._sent.end_sync(is_whole)
        return {
            "tensorway/bytes": nbytes,
            "tensorway/seconds": time.monotonic() - started,
            "tensorway/workers": sender.readers.finished,
            "tensorway/failed_workers": self._readers - sender.readers.finished,
        }

    def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[_Weight]:
        """Gives each name and weight, on this worker's device."""
        if (reader := self._reader) is None:
            raise ConfigError("receive_weights needs an init_process_group before it")
        # verl calls this in the task that then loads the weights.
        if task := asyncio.current_task():
            self._loading = loading = put(None, label="verl's loading of weights")
            task.add_done_callback(lambda _: self._end_loading(reader, loading))
        return self._fetch_ahead(self._buckets(reader, _current_device()))

    def _end_loading(self, reader: BucketReader, loading: Ref) -> None:
        reader.close()
        loading.release()
        if self._loading is loading:
            self._loading = None

    async def _fetch_ahead(self, buckets: Iterator[list[_Weight]]) -> AsyncIterator[_Weight]:
        """The next bucket arrives while the rollout loads this one."""
        loop = asyncio.get_running_loop()
        coming = loop.run_in_executor(self._thread, next, buckets, None)
        try:
            while (bucket := await coming) is not None:
                coming = loop.run_in_executor(self._thread, next, buckets, None)
                bucket.reverse()
                while bucket:
                    yield bucket.pop()
        finally:
            coming.cancel()

    def _buckets(self, reader: BucketReader, device: torch.device) -> Iterator[list[_Weight]]:
        options, came = self._options, set[Key]()

        def land(bucket: Bucket, limit: Deadline) -> list[torch.Tensor]:
            if not options.delta:
                return get(bucket.refs, timeout=limit.left, relay=options.relay, device=device)
            keys, refs = bucket.names, bucket.refs
            came.update(keys)
            kept = self._received.update(keys, refs, timeout=limit.left, relay=options.relay)
            return [tensor.to(device) for tensor in kept]

        # The sender may spend the whole timeout on another worker before it gathers a bucket.
        for keys, tensors in reader.read(land, 2 * options.limit):
            names = [key.name for key in keys] if options.delta else keys
            bucket = list(zip(names, tensors, strict=True))
            tensors.clear()  # So that each is freed as soon as the rollout has loaded it.
            yield bucket
        self._received.keep_only(came)


def _current_device() -> torch.device:
    """With its index, since the thread that fetches has a current device of its own."""
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _wait_for_loading(loading: Ref, timeout: float) -> None:
    # If the worker has died since, Ray's next call to it will say so.
    with contextlib.suppress(ConnectionError):
        try:
            loading.wait(timeout=timeout)
        except DeadlineError:
            raise DeadlineError(
                f"{loading._source} for the sync before this one has not ended after {timeout:g}s; "
                "remove that replica"
            ) from None
