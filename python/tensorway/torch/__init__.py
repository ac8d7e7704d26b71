"""Tensorway as a backend of ``torch.distributed``.

    torch.distributed.init_process_group("tensorway")

Importing this package registers the backend. From 2.14, torch finds it without that.
"""

from tensorway import _compat

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tensorway.torch needs torch; run: pip install 'tensorway[torch]'", name="torch"
    ) from _error

_compat.require_version("torch", _torch.__version__)

from tensorway.torch._backend import register as _register  # noqa: E402
from tensorway.torch._work import report_failures as _report_failures  # noqa: E402

__all__: list[str] = []

_register()
_report_failures()
