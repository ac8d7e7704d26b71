"""The gets of an update: slices into their places, and whole tensors a batch at a time."""

import math
from collections.abc import Iterator, Sequence

import torch

from tensorway._ref import Ref
from tensorway._transfer import get
from tensorway.vllm._messages import ReadOptions
from tensorway.vllm._plan import Forms, Slice

_CASTABLE = {torch.float32, torch.bfloat16, torch.float16}
# A batch takes this much of a device's spare memory, or one tensor's size if that is more.
_BATCH_BYTES = 256 << 20


def read_slices(ref: Ref, forms: Forms, slices: Sequence[Slice], options: ReadOptions) -> None:
    """Fills each slice's ``out`` in one get."""
    parts, outs, converted = [], [], []
    for each in slices:
        part, out, dtype = ref[each.name][each.box], each.out, forms[each.name].dtype
        if dtype != out.dtype and not {dtype, out.dtype} <= _CASTABLE:
            # A get has no such cast, so torch makes it afterwards.
            out = torch.empty(out.shape, dtype=dtype, device=out.device)
            converted.append((each.out, out))
        parts.append(part if out.dim() == len(each.box) else part.reshape(out.shape))
        outs.append(out)
    # With any `dtype`, each tensor is cast to that of its own ``out``.
    get(parts, out=outs, dtype=torch.float32, relay=options.relay, delta=options.delta)
    for out, received in converted:
        out.copy_(received)


def read_whole(
    ref: Ref, forms: Forms, names: Sequence[str], device: torch.device, relay: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """What `load_weights` takes. The tensors keep their dtypes, since a loader may rely on them."""
    for batch in _batches(forms, names):
        parts = [ref[name] for name in batch]
        yield from zip(batch, get(parts, device=device, relay=relay), strict=True)


def _batches(forms: Forms, names: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    total = 0
    for name in names:
        size = forms[name].dtype.itemsize * math.prod(forms[name].shape)
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    if batch:
        yield batch
