"""TransferQueue's backend, chosen by verl's config alone. This file is also the job."""

import os
import subprocess
import sys

import pytest
import ray
import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

ROWS = [torch.arange(1000 * length) for length in (3, 1, 4, 2)]


class Doubler(Worker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def double(self, batch):
        """verl fetches the batch that it is given the keys of, and stores what this returns."""
        assert [row.tolist() for row in batch["input_ids"]] == [row.tolist() for row in ROWS]
        return TensorDict({"doubled": batch["input_ids"] * 2}, batch_size=len(batch))


class Runner:
    """Like verl's own, it starts TransferQueue in an actor."""

    def run(self, config):
        pool = RayResourcePool([1], use_gpu=False, max_colocate_count=1)
        doubler = RayClassWithInitArgs(ray.remote(Doubler))
        workers = RayWorkerGroup(pool, doubler, master_addr="127.0.0.1", master_port="1")
        tq.init(config.transfer_queue)
        assert type(tq.get_client().storage_manager).__module__.startswith("tensorway.")
        keys, ids = list("abcd"), torch.nested.as_nested_tensor(ROWS, layout=torch.jagged)
        fields = TensorDict({"input_ids": ids}, batch_size=4)
        workers.double(tq.kv_batch_put(keys, "train", fields))
        got = tq.kv_batch_get(keys, "train", ["doubled"])["doubled"]
        assert [row.tolist() for row in got] == [(row * 2).tolist() for row in ROWS]
        tq.close()


@pytest.mark.slow
def test_a_batch_goes_to_a_verl_worker_and_back_through_the_backend(sealed):
    from support import TESTS

    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run([sys.executable, __file__], env=os.environ | {"PYTHONPATH": paths}, check=True)


if __name__ == "__main__":
    from verl.trainer.main_ppo import run_ppo

    from support.verl_jobs import compose, documented

    config = compose(
        *documented("Batches in TransferQueue"),
        "transfer_queue.backend.Tensorway.capacity=256MiB",
        "ray_kwargs.ray_init.num_cpus=4",
        "+ray_kwargs.ray_init.address=local",
        "+ray_kwargs.ray_init.include_dashboard=false",
        f"+ray_kwargs.ray_init.object_store_memory={256 << 20}",
    )
    run_ppo(config, ray.remote(Runner))
