"""Tensorway as a backend of ``torch.distributed``.

    torch.distributed.init_process_group("tensorway")

torch finds the backend by itself. Importing this package only registers it ahead of time.
"""

from tensorway import _compat
from tensorway._errors import ConfigError as _ConfigError

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tensorway.torch needs torch; run: pip install 'tensorway[torch]'", name="torch"
    ) from _error

# Before 2.14 a backend cannot be written in Python. Before 2.16 its calls cannot say that they
# have ended or who sent a message, and DDP takes their errors for results.
if _compat.is_older(_torch.__version__, "2.16"):
    raise _ConfigError(
        "Tensorway's backend of torch.distributed needs torch 2.16 or later, and this is "
        f"{_torch.__version__}; run: pip install 'torch>=2.16'"
    )

from tensorway.torch._backend import register as _register
from tensorway.torch._work import report_failures as _report_failures

__all__: list[str] = []

_register()
_report_failures()
