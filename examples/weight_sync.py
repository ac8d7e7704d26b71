"""An FSDP2 trainer on two ranks syncs distilgpt2 to replicas that come and go.

One replica is tensor-parallel over two ranks, and the others hold the whole model. After every
step, each replica's logits are checked against the trainer's.

    python examples/weight_sync.py [MODEL]
"""

import os
import sys
import tempfile
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import nn

import tensorway as tw

RANKS, STEPS = 2, 3
# "The trainer takes a step, and the replicas need its weights."
TOKENS = [464, 21997, 2753, 257, 2239, 11, 290, 262, 2186, 44645, 761, 663, 19590, 13]


def join(rank: int, meeting: str) -> None:
    import tensorway.torch  # noqa: F401  From torch 2.14, this is not needed.

    dist.init_process_group("tensorway", f"file://{meeting}", rank=rank, world_size=RANKS)


class Model:
    model: Any

    @torch.no_grad()
    def logits(self) -> Any:
        return self.model(torch.tensor([TOKENS])).logits.numpy()


class Trainer(Model):
    def __init__(self, name: str, rank: int, meeting: str) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from transformers import AutoModelForCausalLM

        join(rank, meeting)
        self.model = AutoModelForCausalLM.from_pretrained(name)
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*self.model.transformer.h, self.model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def step(self) -> float:
        tokens = torch.tensor([TOKENS])
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.detach())

    def shards(self) -> tw.Ref:
        """A copy of this rank's DTensors, so it is free to step again at once."""
        return tw.put(self.model.state_dict())


class Replica(Model):
    """Starts with no weights, and needs only `versions` to get them."""

    def __init__(self, name: str, versions: tw.Versions) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        make: Any = AutoModelForCausalLM.from_config
        with torch.device("meta"):
            self.model = make(AutoConfig.from_pretrained(name))
        self.model.to_empty(device="cpu").eval().tie_weights()
        self.versions = versions
        self.version: int | None = None

    def sync(self) -> int:
        out = self.model.state_dict()
        self.version, _ = self.versions.get(out=out, after=self.version, relay=True)
        return self.version


class Summed(nn.Module):
    """A projection of which each rank has some rows."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(columns))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        term = inputs @ self.weight
        dist.all_reduce(term)
        return term + self.bias


class ParallelReplica(Replica):
    """One rank's share of the attention heads and hidden units of every layer."""

    def __init__(self, name: str, versions: tw.Versions, rank: int, meeting: str) -> None:
        super().__init__(name, versions)
        join(rank, meeting)
        self.rank, width = rank, self.model.config.n_embd
        for block in self.model.transformer.h:
            linear, share = type(block.mlp.c_fc), width // RANKS
            block.attn.c_attn, block.attn.split_size = linear(3 * share, width), share
            block.attn.c_proj = Summed(share, width)
            block.mlp.c_fc, block.mlp.c_proj = linear(4 * share, width), Summed(4 * share, width)

    def sync(self) -> int:
        # All ranks of a replica must have the same version, so one of them chooses.
        choice: list[Any] = [self.versions.latest(after=self.version) if self.rank == 0 else None]
        dist.broadcast_object_list(choice, src=0)
        version, ref = choice[0]
        pairs = [
            pair
            for name, weight in self.model.named_parameters()
            for pair in self.parts(name, ref[name], weight)
        ]
        tw.get([part for part, _ in pairs], out=[out for _, out in pairs], relay=True)
        self.version = version
        return int(version)

    def parts(self, name: str, whole: tw.Ref, own: torch.Tensor) -> list[tuple[tw.Ref, Any]]:
        """The parts of a tensor that this rank needs, and where each is to land."""

        def share(size: int, block: int = 0) -> slice:
            start = (block * RANKS + self.rank) * size
            return slice(start, start + size)

        if ".c_attn." in name:  # Its own heads of q, of k and of v, side by side in one weight.
            views = enumerate(own.detach().chunk(3, dim=-1))
            return [(whole[..., share(view.shape[-1], block)], view) for block, view in views]
        if ".c_fc." in name:
            return [(whole[..., share(own.shape[-1])], own)]
        if name.endswith(".c_proj.weight"):
            return [(whole[share(len(own))], own)]
        return [(whole, own)]


def main(name: str = "distilbert/distilgpt2") -> None:
    remote: Any = ray.remote(num_cpus=0)
    with tw.Versions(label="weights") as versions, tempfile.TemporaryDirectory() as folder:
        training, serving = os.path.join(folder, "training"), os.path.join(folder, "serving")
        trainers = [remote(Trainer).remote(name, rank, training) for rank in range(RANKS)]
        replicas = {
            "whole": [remote(Replica).remote(name, versions)],
            "parallel": [
                remote(ParallelReplica).remote(name, versions, rank, serving)
                for rank in range(RANKS)
            ],
        }
        previous = None
        for step in range(STEPS):
            loss, *_ = ray.get([rank.step.remote() for rank in trainers])
            shards = ray.get([rank.shards.remote() for rank in trainers])
            version = versions.publish(tw.merge(shards))

            if step == 1:
                replicas["late"] = [remote(Replica).remote(name, versions)]
            syncs = {key: [rank.sync.remote() for rank in ranks] for key, ranks in replicas.items()}
            if step == 1:
                ray.kill(replicas.pop("whole")[0])

            wanted = logits(trainers)
            assert previous is None or (wanted - previous).abs().max() > 0.1
            previous, gaps = wanted, []
            for key, ranks in replicas.items():
                assert set(ray.get(syncs[key])) == {version}
                gap = float((logits(ranks) - wanted).abs().max())
                # A sum over ranks adds in another order, so only a whole replica is exact.
                assert gap <= (1e-3 if key == "parallel" else 0), (key, gap)
                gaps.append(f"{key} {gap:.1g}")
            print(f"version {version}: loss {loss:.3f}, gap in logits: {', '.join(gaps)}")


def logits(ranks: list[Any]) -> torch.Tensor:
    return torch.tensor(ray.get([rank.logits.remote() for rank in ranks])[0])


if __name__ == "__main__":
    ray.init()
    main(*sys.argv[1:])
