"""Trains a small model with DDP and with FSDP2, on Tensorway and on Gloo, and prints the losses.

torchrun --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensorway.torch  # noqa: F401  From torch 2.14, this is not needed.

STEPS = 30


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1)
    )


def with_ddp(group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(make_model(), process_group=group)


def with_fsdp(group: dist.ProcessGroup) -> nn.Module:
    model, mesh = make_model(), DeviceMesh.from_group(group, "cpu")
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def train(model: nn.Module, group: dist.ProcessGroup) -> list[float]:
    """Each step's loss, averaged over the ranks, each of which has data of its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    data = torch.Generator().manual_seed(1 + group.rank())
    losses = []
    for _ in range(STEPS):
        inputs = torch.randn(64, 16, generator=data)
        targets = inputs[:, :4].sum(dim=1, keepdim=True).tanh()
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total, group=group)
        losses.append(total.item() / group.size())
    return losses


def main() -> None:
    dist.init_process_group("tensorway")  # All that a program of your own has to change.
    groups = {"tensorway": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    curves = {}
    for method, wrap in {"ddp": with_ddp, "fsdp2": with_fsdp}.items():
        for backend, group in groups.items():
            assert isinstance(group, dist.ProcessGroup)
            curves[f"{method}/{backend}"] = train(wrap(group), group)
    if dist.get_rank() == 0:
        print("step", *(f"{name:>16}" for name in curves))
        for step, losses in enumerate(zip(*curves.values(), strict=True)):
            print(f"{step:4}", *(f"{loss:16.9f}" for loss in losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
