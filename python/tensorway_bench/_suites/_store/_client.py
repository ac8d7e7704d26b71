"""A client of TransferQueue, in an actor."""

import multiprocessing
import time
from collections.abc import Sequence
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

import tensorway.transfer_queue  # noqa: F401
from tensorway_bench._suites._store._endpoints import End, touch
from tensorway_bench._suites._store._rows import Field, keys

_PARTITION = "bench"
_CROWD_SECONDS = 300


class Client(End):
    def start(self, backend: dict[str, Any]) -> None:
        self._config = tq.init(OmegaConf.create({"backend": backend}))

    def stop(self) -> None:
        tq.close()
        self.free()

    def put(self, fields: Sequence[Field]) -> float:
        rows, nbytes = range(fields[0].count), fields[0].size * fields[0].count
        places = self.source(nbytes * len(fields))[: nbytes * len(fields)].view(len(fields), -1)
        batch = {f"f{n}": field.fill(places[n], rows) for n, field in enumerate(fields)}
        wanted, data = keys(rows), TensorDict(batch, len(rows))
        start = time.perf_counter()
        tq.kv_batch_put(wanted, _PARTITION, data)
        return time.perf_counter() - start

    def get(self, fields: Sequence[Field]) -> float:
        rows = range(fields[0].count)
        wanted = keys(rows)
        start = time.perf_counter()
        data = tq.kv_batch_get(wanted, _PARTITION)
        for n in range(len(fields)):
            touch(data[f"f{n}"])
        seconds = time.perf_counter() - start
        for n, field in enumerate(fields):
            field.check(data[f"f{n}"], rows)
        return seconds

    def look_up(self, count: int) -> float:
        wanted, client = keys(range(count)), tq.get_client()
        start = time.perf_counter()
        client.kv_retrieve_meta(wanted, _PARTITION)
        return time.perf_counter() - start

    def put_in_pieces(self, field: Field) -> None:
        for rows, batch in self.pieces(field):
            tq.kv_batch_put(keys(rows), _PARTITION, TensorDict({"f0": batch}, len(rows)))
        self.free()

    def get_rows(self, field: Field, rows: list[int]) -> float:
        wanted = keys(rows)
        return self.timed(lambda: tq.kv_batch_get(wanted, _PARTITION)["f0"], field, rows)

    def clear(self, count: int) -> None:
        tq.kv_clear(keys(range(count)), _PARTITION)

    def crowd(self, clients: int, field: Field, rounds: int) -> tuple[int, int]:
        """The values that they leave in the store, and the samples that are not got intact."""
        controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")
        config: Any = ray.get(controller.get_config.remote())
        # Forked, as a DataLoader's workers are: each would take seconds to import torch.
        context = multiprocessing.get_context("fork")
        ready, good = context.Barrier(clients), context.Array("i", clients)
        shared = config, field, rounds, ready, good
        children = [context.Process(target=_work, args=(n, *shared)) for n in range(clients)]
        ends = time.monotonic() + _CROWD_SECONDS
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(max(0, ends - time.monotonic()))
        finally:
            for child in filter(lambda child: child.is_alive(), children):
                child.kill()
        left = sum(unit.values for unit in config.backend.Tensorway.handle.store.stats())
        return left, clients * rounds * field.count - sum(good[:])


def _work(number: int, config: Any, like: Field, rounds: int, ready: Any, good: Any) -> None:
    torch.set_num_threads(1)
    client = tq.TransferQueueClient(f"crowd {number}", config.controller.zmq_info, zmq_io_threads=1)
    client.initialize_storage_manager("Tensorway", config.backend.Tensorway)
    rows, memory = range(like.count), torch.empty(like.size * like.count, dtype=torch.uint8)
    wanted = [f"{number}/{key}" for key in keys(rows)]
    ready.wait(_CROWD_SECONDS)
    for step in range(rounds):
        field = Field(like.size, like.count, number * rounds + step, ragged=True)
        data = TensorDict({"f0": field.fill(memory, rows)}, len(rows))
        client.put(data, client.kv_retrieve_meta(wanted, _PARTITION, create=True))
        meta = client.kv_retrieve_meta(wanted, _PARTITION)
        field.check(client.get_data(meta)["f0"], rows)
        good[number] += len(rows)
        client.clear_samples(meta)
