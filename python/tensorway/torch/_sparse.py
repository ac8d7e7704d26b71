"""The sum of sparse tensors, which DDP needs for embeddings with ``sparse=True``."""

from datetime import timedelta

import torch

from tensorway._collective.group import Group
from tensorway._errors import MismatchError


def allreduce(group: Group, tensors: list[torch.Tensor], timeout: timedelta | None) -> None:
    """Every rank gathers all entries, and adds them up in the same order. `tensors` are equal."""
    mine, size = tensors[0].detach().coalesce(), group.world_size
    indices, values = mine.indices(), mine.values()
    form = torch.tensor([len(values), mine.sparse_dim(), *mine.shape], device="cpu")
    forms = form.new_empty(size, len(form))
    group.allgather(forms, form, timeout=timeout)
    counts = []
    for rank, (count, *theirs) in enumerate(forms.tolist()):
        if theirs != form[1:].tolist():
            raise MismatchError(
                f"rank {rank} has a tensor of shape {theirs[1:]} with {theirs[0]} sparse "
                f"dimensions, but rank {group.rank} has {list(mine.shape)} with {mine.sparse_dim()}"
            )
        counts.append(count)
    all_indices = indices.new_empty(len(indices), sum(counts))
    all_values = values.new_empty(sum(counts), *values.shape[1:])
    group.alltoall(torch.split(all_indices, counts, dim=1), [indices] * size, timeout=timeout)
    group.alltoall(all_values, [values] * size, counts, timeout=timeout)
    total = torch.sparse_coo_tensor(all_indices, all_values, mine.shape, check_invariants=True)
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(total.coalesce())
