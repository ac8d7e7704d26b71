"""Data-parallel training that the driver steers, checked against one process.

The driver queues every step without waiting. Weights and gradients move only between the actors.

    python examples/data_parallel.py
"""

from typing import Any

import ray
import torch
from torch import nn

import tensorway.ray
from tensorway.ray import collective

WORKERS, STEPS, BATCH = 2, 20, 32

Tensors = dict[str, torch.Tensor]


class Learner:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def weights(self) -> Tensors:
        return self.model.state_dict()

    def load(self, weights: Tensors) -> None:
        self.model.load_state_dict(weights)

    def gradients(self, step: int, shard: int, shards: int) -> Tensors:
        """Of the loss on one shard of this step's batch."""
        batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
        inputs = batch.chunk(shards)[shard]
        loss = nn.functional.mse_loss(self.model(inputs), inputs.sum(1, keepdim=True).sin())
        names, parameters = zip(*self.model.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

    def descend(self, gradients: Tensors) -> None:
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                parameter.sub_(gradients[name], alpha=0.05)


def main() -> None:
    options: dict[str, Any] = {"num_cpus": 0, "enable_tensor_transport": True}
    remote: Any = ray.remote(**options)
    workers = [remote(Learner).remote(seed) for seed in range(WORKERS)]
    direct = {"tensor_transport": "tensorway"}

    copies = collective.broadcast(workers[0].weights.options(**direct).remote(), workers)
    queued = [worker.load.remote(copy) for worker, copy in zip(workers, copies, strict=True)]
    for step in range(STEPS):
        gradients = [
            worker.gradients.options(**direct).remote(step, shard, WORKERS)
            for shard, worker in enumerate(workers)
        ]
        averages = collective.allreduce(gradients, workers, op="avg")
        queued += [w.descend.remote(average) for w, average in zip(workers, averages, strict=True)]
    ray.get(queued)

    alone = Learner(seed=0)
    for step in range(STEPS):
        alone.descend(alone.gradients(step, shard=0, shards=1))
    first, *others = ray.get([worker.weights.remote() for worker in workers])
    gap = max((first[name] - tensor).abs().max() for name, tensor in alone.weights().items())
    assert gap < 1e-5
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
    print(f"{WORKERS} workers have the same bits, within {gap:.1e} of one process")


if __name__ == "__main__":
    tensorway.ray.enable()
    ray.init()
    main()
