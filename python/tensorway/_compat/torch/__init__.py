"""The private names of torch. This module does not import torch, and the others here do.

These read private attributes, for code that must also work without torch. Each is checked when
`tensors` or `jagged` is imported.
"""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tensorway._compat import require_names

impl_address: Callable[[Any], int] = operator.attrgetter("_cdata")
"""The address of the C++ object of a tensor or a storage, which identifies it."""
IS_ZERO_TENSOR = "_is_zerotensor"
is_zero_tensor: Callable[[Any], bool] = operator.methodcaller(IS_ZERO_TENSOR)
"""Whether a tensor is all zeros and has no memory, as autograd makes them."""
local_tensor: Callable[[Any], Any] = operator.attrgetter("_local_tensor")
"""This rank's part of a DTensor. The public `to_local` goes through autograd."""
ragged_dim: Callable[[Any], int] = operator.attrgetter("_ragged_idx")
jagged_values: Callable[[Any], Any] = operator.attrgetter("_values")


def module_tables(module: Any) -> list[Any]:
    """The dicts in which a ``torch.nn.Module`` keeps its attributes."""
    return [module._parameters, module._buffers, module._modules, vars(module)]


def dtensor_types() -> tuple[type, ...]:
    """Empty until its module has been imported, since no DTensor can exist before that."""
    if (kind := getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)) is None:
        return ()
    require("Sending DTensors", ["torch.distributed.tensor:DTensor._local_tensor"])
    return (kind,)


def require(feature: str, names: Iterable[str]) -> None:
    require_names(feature, f"torch {sys.modules['torch'].__version__}", "torch 2.16", names)
