"""The driver of one peer's job. Tensorway is on or off for a whole job, so each has its own."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.local_ray import result
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link
from tensorway_bench._suites._ray._peers import Peer, Work, environment


def variables(peer: str) -> dict[str, str]:
    """Ray reads these as it is imported."""
    return environment(peer, None)


def _nothing() -> None:
    pass


def _filled(size: int, seed: int) -> Any:
    import torch

    return torch.full((size,), seed, dtype=torch.uint8)


def _as_task_here(function: Callable[..., object]) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    task: Any = ray.remote(function)
    return task.options(scheduling_strategy=here)


class Job:
    def __init__(self) -> None:
        self._pair: Any = None
        self._seed = 0

    def connect(self, peer: str, address: str, here: str | None) -> None:
        if peer == "tensorway":
            import tensorway.ray

            tensorway.ray.enable(objects=True)
        self._peer = Peer(peer, None)
        ray.init(
            address,
            runtime_env={"env_vars": {name: os.environ[name] for name in variables(peer)}},
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=here,
        )

    def start(self, readers: int, link: Link | None, nodes: tuple[str, str]) -> None:
        from tensorway_bench._suites._ray._pair import Pair

        self.stop()
        self._pair = Pair(self._peer, Work(readers=readers), link, *nodes)

    def prepare(self, case: Case, as_arrays: bool) -> None:
        self._pair.prepare(case, as_arrays)

    def hops(self, count: int) -> list[float]:
        return [self._pair.hop(self._peer) for _ in range(count)]

    def path(self) -> str:
        return str(self._pair.path())

    def empty_tasks(self, count: int) -> list[float]:
        task = _as_task_here(_nothing)
        result([task.remote() for _ in range(count // 10)])  # Ray has ended the idle workers.
        start = time.perf_counter()
        result([task.remote() for _ in range(count)])
        return [time.perf_counter() - start]

    def task_result(self, size: int) -> list[float]:
        """The time includes filling the tensor, and reading all of it."""
        self._seed = self._seed % 255 + 1
        task = _as_task_here(_filled)
        result(task.remote(size, 0))  # Ray has ended the idle workers.
        start = time.perf_counter()
        tensor = result(task.remote(size, self._seed))
        if (len(tensor), *map(int, tensor.aminmax())) != (size, self._seed, self._seed):
            raise CommandError("wrong result: not the tensor that the task has made")
        return [time.perf_counter() - start]

    def library(self, name: str, size: int, repeats: int) -> list[float]:
        from tensorway_bench._suites._objects import _libraries

        seconds: list[float] = getattr(_libraries, name)(size, repeats)
        return seconds

    def stop(self) -> None:
        if self._pair:
            self._pair.close()
        self._pair = None

    def close(self) -> None:
        ray.shutdown()
