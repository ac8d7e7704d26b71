"""Turns what a trainer has into the value that one of its ranks puts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorway._values.shards import Shard
from tensorway.vllm._coverage import find_ties


def check_source(source: object) -> None:
    if not isinstance(source, torch.nn.Module | Mapping) and not hasattr(source, "iter_local"):
        raise TypeError(
            "the source of the weights is a module, a dict of tensors or one of vLLM's "
            f"WeightSources, not a {type(source).__name__}"
        )


def local_weights(source: Any, rank: int, ranks: int) -> Mapping[str, object]:
    """This rank's tensors and shards. They stay as they are until the trainer's next step."""
    if isinstance(source, torch.nn.Module):
        return _checkpoint_of(source)
    if isinstance(source, Mapping):
        return dict(source)
    metas = {meta.name: (number, meta) for number, meta in enumerate(source.metadata)}
    is_local = source.implements_iter_local()
    # Any other source may reuse a tensor's memory for the next that it yields.
    is_stable = is_local and type(source).__name__ == "ModuleSource"
    weights: dict[str, object] = {}
    for name, tensor in source.iter_local() if is_local else source.iter_full():
        number, meta = metas[name]
        is_piece = is_local and meta.placements is not None
        # Every owner has a whole tensor, so they take turns to be the one that keeps it.
        owners = meta.owners or range(ranks)
        if is_piece or owners[number % len(owners)] == rank:
            kept = tensor.detach() if is_stable else tensor.detach().clone()
            weights[name] = Shard(kept, _offset(meta, rank), meta.shape) if is_piece else kept
    return weights


def _checkpoint_of(module: torch.nn.Module) -> dict[str, object]:
    """Its ``state_dict`` as it would be saved: a tied parameter has only its first name."""
    weights = module.state_dict()
    for name, first in find_ties(module).items():
        if name != first and first in weights:
            weights.pop(name, None)
    # torch.compile wraps a module in another, which has it under this name.
    return {name.replace("_orig_mod.", ""): value for name, value in weights.items()}


def _offset(meta: Any, rank: int) -> list[int]:
    """Where a rank's piece begins, if each axis of the mesh splits as `torch.chunk` does."""
    offset, size = [0] * len(meta.shape), list(meta.shape)
    coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
    for placement, pieces, index in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            chunk = -(-size[dim] // pieces)
            start = min(chunk * int(index), size[dim])
            offset[dim] += start
            size[dim] = min(chunk, size[dim] - start)
    return offset
