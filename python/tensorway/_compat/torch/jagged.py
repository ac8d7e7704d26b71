"""Makes jagged tensors as torch's own operators do.

The public `nested_tensor_from_jagged` takes four times as long, and logs a warning about tracing.
"""

from typing import Any

import torch

from tensorway._compat import find
from tensorway._compat.torch import require

_MODULE = "torch.nested._internal.nested_tensor"
_USED = "_metadata_cache", "_ragged_idx", "_values"

require(
    "Making jagged batches",
    [f"{_MODULE}:_store_val_in_tensor", *(f"{_MODULE}:NestedTensor.__init__/{n}" for n in _USED)],
)
_nested = find(_MODULE)


def make(values: torch.Tensor, offsets: torch.Tensor, dim: int, shortest: int, longest: int) -> Any:
    """`dim` is the ragged dimension of the result."""
    bounds = {"min_seqlen": shortest, "max_seqlen": longest}
    cache = {name: _nested._store_val_in_tensor(length) for name, length in bounds.items()}
    return _nested.NestedTensor(values, offsets, _ragged_idx=dim, _metadata_cache=cache)
