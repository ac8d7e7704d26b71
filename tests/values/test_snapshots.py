"""A reader gets the bytes that were put, however their owner writes them afterwards."""

import random

import numpy as np
import torch

import tensorway as tw


def _shared(tensor):
    return tensor.share_memory_()


def _logged(tensor):
    tensor.numpy().mean()
    return tensor


MAKERS = [
    lambda tensor: tensor,
    _logged,
    _shared,
    lambda tensor: torch.from_numpy(tensor.numpy().copy()),
    lambda tensor: tw.get(tw.put(tensor)),
    lambda tensor: torch.cat([tensor, tensor])[len(tensor) :],
]


def _fused_step(tensor):
    parameter = torch.nn.Parameter(tensor)
    parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW([parameter], lr=1, fused=True).step()


def _resize(tensor):
    if (storage := tensor.untyped_storage()).resizable() and not storage.is_shared():
        size = storage.nbytes()
        storage.resize_(0).resize_(size)
    tensor.fill_(-1)


WRITERS = [
    lambda tensor: tensor.add_(1),
    lambda tensor: tensor.data.neg_(),
    lambda tensor: tensor.numpy().fill(-2),
    lambda tensor: np.from_dlpack(tensor).fill(-3),
    _fused_step,
    _resize,
]


def test_a_copied_value_is_a_snapshot_and_a_lent_one_is_that_or_an_error(peer):
    def read(ref):
        try:
            return tw.get(ref)["w"].numpy().tobytes()
        except tw.ReleasedError:
            return None

    draw = random.Random(12)
    for step in range(150):
        seeded = torch.Generator().manual_seed(step)
        tensor = draw.choice(MAKERS)(
            1 + torch.rand(int(2 ** draw.uniform(0, 19)), generator=seeded)
        )
        expected, copy = tensor.clone().numpy().tobytes(), draw.random() < 0.6
        with tw.put({"w": tensor}, copy=copy) as ref:
            draw.choice(WRITERS)(tensor)
            assert tensor.clone().numpy().tobytes() != expected
            got = peer(read, ref) if draw.random() < 0.5 else read(ref)
            assert got == expected or (got is None and not copy), f"step {step}"
