"""Tensorway as a backend of ``torch.distributed``, for tensors on the CPU.

    torch.distributed.init_process_group("tensorway")

torch finds the backend by itself. Importing this package only registers it ahead of time.
"""

from tensorway import _versions

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tensorway.torch needs torch; run: pip install 'tensorway[torch]'", name="torch"
    ) from _error

_versions.require("torch", _torch.__version__)

from tensorway.torch._backend import register as _register  # noqa: E402

__all__: list[str] = []

_register()
