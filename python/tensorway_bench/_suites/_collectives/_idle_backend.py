"""A backend of ``torch.distributed`` that does nothing, and so shows what torch itself costs.

Importing this module registers it.
"""

from typing import Any

import torch.distributed as dist

from tensorway._compat.torch import distributed
from tensorway._compat.torch.distributed import c10d

_NAME = "idle"


class _Backend(c10d.Backend):
    def __init__(self, opts: Any, pg_options: object) -> None:
        super().__init__(opts.group_rank, opts.group_size)
        self._options = c10d.Backend.Options(_NAME, opts.timeout)

    def allreduce(self, tensors: object, opts: object) -> None:
        pass

    def broadcast(self, tensors: object, opts: object) -> None:
        pass

    def barrier(self, opts: object) -> None:
        """The ranks still take their turns together, as they do with the other backends."""
        dist.barrier()

    def getBackendName(self) -> str:
        return _NAME

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options


dist.Backend.register_backend(_NAME, _Backend, extended_api=True, devices=["cpu"])
distributed.skip_flight_recorder(_NAME)
