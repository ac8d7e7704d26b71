"""The private names of ``torch.distributed``."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tensorway._compat.torch import require

_C10D = "torch._C._distributed_c10d"
require("A collective through torch", [f"{_C10D}:Backend.Options._timeout", f"{_C10D}:Store"])

from torch._C import _distributed_c10d as c10d  # noqa: E402

__all__ = ["ALLGATHER_INTO", "REDUCE_SCATTER_INTO", "c10d"]

# The methods of a backend that take one flat tensor in place of a list.
ALLGATHER_INTO, REDUCE_SCATTER_INTO = "_allgather_base", "_reduce_scatter_base"


def get_timeout(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def skip_flight_recorder(backend: str) -> None:
    """This only saves time, so it does nothing if torch has renamed the set."""
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)
