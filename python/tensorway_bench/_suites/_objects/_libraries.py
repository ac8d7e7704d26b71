"""A small program for each of Ray's libraries. None names Tensorway, and each checks its results.

Each takes the bytes of its value and a count, and gives the seconds of that many warm rounds.
"""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorway.cli._common.errors import CommandError


def _timed(repeats: int, one_round: Callable[[int], Callable[[], object]]) -> list[float]:
    """`one_round` does the work, and returns a check of it. The first round only warms up."""
    seconds = []
    for number in range(1, repeats + 2):
        start = time.perf_counter()
        is_right = one_round(number)
        seconds.append(time.perf_counter() - start)
        if not is_right():
            raise CommandError("wrong result")
    return seconds[1:]


def _ramp(size: int) -> torch.Tensor:
    return torch.arange(size // 4, dtype=torch.int32)


def data(size: int, repeats: int) -> list[float]:
    from ray import data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    data.DataContext.get_current().enable_progress_bars = False
    rows = _ramp(size).numpy().reshape(64, -1)

    def one_round(number: int) -> Callable[[], object]:
        blocks = data.from_numpy(np.split(rows, 2))
        mapped = blocks.map_batches(lambda batch: {"data": batch["data"] + number}, batch_size=32)
        got = [batch["data"] for batch in mapped.iter_batches(batch_size=32)]
        return lambda: np.array_equal(np.sort(np.concatenate(got), axis=0), rows + number)

    return _timed(repeats, one_round)


def train(size: int, repeats: int) -> list[float]:
    """Only one round, since each would start its workers anew, which is most of the time."""
    from ray import train
    from ray.train.torch import TorchTrainer

    logging.getLogger("ray.train").setLevel(logging.ERROR)

    def loop(config: dict[str, Any]) -> None:
        total = config["tensor"].clone()
        torch.distributed.all_reduce(total)
        if not torch.equal(total, 2 * torch.arange(len(total), dtype=torch.int32)):
            raise ValueError("wrong result")

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        trainer: Any = TorchTrainer(
            loop,
            train_loop_config={"tensor": _ramp(size)},
            scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.01}),
            run_config=train.RunConfig(storage_path=folder),
        )
        trainer.fit()
        return [time.perf_counter() - start]


def serve(size: int, repeats: int) -> list[float]:
    from ray import serve

    class Model:
        async def __call__(self, tensor: torch.Tensor, number: int) -> torch.Tensor:
            return tensor + number

    quiet: Any = {"log_level": "ERROR", "enable_access_log": False}
    serve.start(proxy_location="Disabled", logging_config=quiet)
    deployment: Any = serve.deployment(ray_actor_options={"num_cpus": 0}, logging_config=quiet)
    handle, tensor = serve.run(deployment(Model).bind(), route_prefix=None), _ramp(size)

    def one_round(number: int) -> Callable[[], object]:
        reply: Any = handle.remote(tensor, number)
        got = reply.result()
        return lambda: torch.equal(got, tensor + number)

    try:
        return _timed(repeats, one_round)
    finally:
        serve.shutdown()  # type: ignore[no-untyped-call]


def rllib(size: int, repeats: int) -> list[float]:
    """One iteration of PPO, and then the rounds: new weights go to two env runners."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    width = math.isqrt(size // 4)
    config: Any = PPOConfig()  # type: ignore[no-untyped-call]
    config.environment("CartPole-v1").debugging(log_level="ERROR")
    config.env_runners(num_env_runners=2, num_cpus_per_env_runner=0)
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[width, width]))
    algorithm = config.build_algo()
    learner, runners = algorithm.learner_group, algorithm.env_runner_group

    def digest(runner: Any) -> float:
        actor = (each for name, each in runner.module.named_parameters() if "critic" not in name)
        return float(
            sum(each.detach().double().sum() for each in actor if each.numel() > 4 * width)
        )

    def one_round(number: int) -> Callable[[], object]:
        runners.sync_weights(from_worker_or_learner_group=learner, timeout_seconds=None)
        return lambda: len({*runners.foreach_env_runner(digest), before}) == 2

    try:
        before = digest(algorithm.env_runner)
        algorithm.train()
        return _timed(repeats, one_round)
    finally:
        algorithm.stop()
