"""Calls with several tensors for each rank, which Gloo treats as copies on several devices."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorway._errors import ConfigError, MismatchError

_FOLDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def single(entries: list[Any], call: str) -> None:
    if len(entries) > 1:
        raise MismatchError(f"{call} takes one tensor for each rank, not a list of {len(entries)}")


def check_alike(tensors: list[Tensor]) -> None:
    forms = [f"{list(tensor.shape)} x {tensor.dtype}" for tensor in tensors]
    if other := next((form for form in forms if form != forms[0]), None):
        raise MismatchError(f"the tensors of a list must be alike, but are {forms[0]} and {other}")


@torch.no_grad()
def fold(tensors: list[Tensor], op: str) -> None:
    """Leaves the reduction of this rank's tensors in each of them."""
    check_alike(tensors)
    if op not in _FOLDS:
        raise ConfigError(f"op is {op!r}, but for a list it must be one of {', '.join(_FOLDS)}")
    operands = (tensor.to(tensors[0].device) for tensor in tensors)
    total = functools.reduce(_FOLDS[op], operands)
    for tensor in tensors:
        tensor.copy_(total)


@torch.no_grad()
def spread(tensors: list[Tensor], source: int, is_root: bool) -> None:
    """On the root of a broadcast, copies one of its tensors into the others."""
    check_alike(tensors)
    if not 0 <= source < len(tensors):
        raise MismatchError(f"rootTensor is {source}, but the list has {len(tensors)} tensors")
    for tensor in tensors if is_root else ():
        tensor.copy_(tensors[source])


def by_rank(outputs: list[list[Tensor]], inputs: list[Tensor], size: int) -> list[list[Tensor]]:
    """For an allgather, what each rank fills: its stretch of every list of outputs."""
    count = len(inputs)
    if [len(parts) for parts in outputs] != [count * size] * count:
        raise MismatchError(
            f"an allgather of {count} tensors needs {count} lists of {count * size} outputs"
        )
    starts = range(0, count * size, count)
    return [[part for parts in outputs for part in parts[at : at + count]] for at in starts]
