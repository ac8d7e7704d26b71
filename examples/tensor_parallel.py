"""A tensor-parallel forward pass as a compiled graph, checked against one process.

Each actor holds a slice of every layer's hidden units, so each layer ends in one allreduce.

    python examples/tensor_parallel.py
"""

from typing import Any

import ray
import torch
from ray.dag import InputNode, MultiOutputNode

from tensorway.ray import dag

WORKERS, LAYERS, WIDTH, HIDDEN = 2, 3, 64, 256


class Shard:
    def __init__(self, shard: int, shards: int) -> None:
        noise = torch.Generator().manual_seed(0)
        ups = torch.randn(LAYERS, WIDTH, HIDDEN, generator=noise) / WIDTH**0.5
        downs = torch.randn(LAYERS, HIDDEN, WIDTH, generator=noise) / HIDDEN**0.5
        self.ups, self.downs = ups.chunk(shards, 2)[shard], downs.chunk(shards, 1)[shard]

    def embed(self, tokens: list[int]) -> torch.Tensor:
        return torch.outer(torch.tensor(tokens), torch.linspace(0, 1, WIDTH)).sin()

    def layer(self, index: int, activations: torch.Tensor) -> torch.Tensor:
        """This shard's term of the layer's output."""
        return torch.matmul(torch.tanh(activations @ self.ups[index]), self.downs[index])


def main() -> None:
    remote: Any = ray.remote(num_cpus=0)
    workers = [remote(Shard).remote(shard, WORKERS) for shard in range(WORKERS)]

    with InputNode() as tokens:
        activations = [worker.embed.bind(tokens) for worker in workers]
        for index in range(LAYERS):
            terms = [w.layer.bind(index, x) for w, x in zip(workers, activations, strict=True)]
            activations = dag.allreduce.bind(terms)
        graph = MultiOutputNode([dag.direct(node) for node in activations])
    compiled = graph.experimental_compile()

    alone, gap = Shard(shard=0, shards=1), 0.0
    prompts = [list(range(length)) for length in (1, 7, 128)]
    for prompt, refs in [(prompt, compiled.execute(prompt)) for prompt in prompts]:
        wanted = alone.embed(prompt)
        for index in range(LAYERS):
            wanted = alone.layer(index, wanted)
        outputs: Any = ray.get(refs)
        assert all(torch.equal(outputs[0], output) for output in outputs)
        gap = max(gap, float((outputs[0] - wanted).abs().max()))
    compiled.teardown()
    assert gap < 1e-5
    print(f"{WORKERS} shards have the same bits, within {gap:.1e} of one process")


if __name__ == "__main__":
    ray.init()
    main()
