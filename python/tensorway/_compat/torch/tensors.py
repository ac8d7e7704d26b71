"""The private functions with which torch takes tensors apart, rebuilds them and copies them."""

from typing import Any

import torch

from tensorway._compat import require_version
from tensorway._compat.torch import require

_TENSOR = "_cdata", "_indices", "_is_zerotensor", "_make_subclass", "_values", "_version"

require_version("torch", torch.__version__)
require(
    "Sending torch tensors",
    [
        *(f"torch:Tensor.{name}" for name in _TENSOR),
        # Not `Module.__init__`, which torch.compile replaces with a wrapper.
        *(
            f"torch.nn:Module.__getattr__/{name}"
            for name in ("_buffers", "_modules", "_parameters")
        ),
        "torch:TypedStorage.__init__/_internal",
        "torch:TypedStorage.__init__/_untyped_storage",
        "torch:UntypedStorage._cdata",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch:_C._from_dlpack",
        "torch:_foreach_copy_",
        "torch._utils:_get_obj_state",
        "torch._utils:_rebuild_nested_tensor",
        "torch._utils:_set_obj_state",
    ],
)

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
make_subclass = torch.Tensor._make_subclass
copy_each = torch._foreach_copy_
from_capsule = torch._C._from_dlpack
"""The public ``from_dlpack`` is Python, and would take as long again for each tensor."""
get_state: Any = torch._utils._get_obj_state
set_state: Any = torch._utils._set_obj_state
rebuild_nested: Any = torch._utils._rebuild_nested_tensor


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The public `indices` and `values` refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def untyped(storage: Any) -> Any:
    """Like `typed`, this avoids the warning that ``TypedStorage`` is deprecated."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
