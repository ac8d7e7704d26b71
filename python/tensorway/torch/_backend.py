"""Registers the backend, and makes what torch wants for each process group."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tensorway._collective.rendezvous import StoreAdapter
from tensorway._compat.torch import distributed
from tensorway._compat.torch.distributed import c10d
from tensorway._errors import ConfigError
from tensorway.torch._collectives import NAME, Collectives
from tensorway.torch._process_group import ProcessGroup

_RECORDER_SETTINGS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def register() -> None:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", "cuda", *([accelerator.type] if accelerator else [])]
    dist.Backend.register_backend(
        NAME, _create, extended_api=True, devices=list(dict.fromkeys(devices))
    )
    # torch's flight recorder takes a quarter of a small call's time, and our errors name the
    # missing ranks without it. So it runs only for those who ask for it.
    if not any(map(os.environ.get, _RECORDER_SETTINGS)):
        distributed.skip_flight_recorder(NAME)


def _create(opts: Any, pg_options: object) -> "Backend | ProcessGroup":
    # Only a default group can meet another job's. The rest are named within its store.
    store = StoreAdapter(opts.store, has_unique_names=dist.is_initialized())
    arguments = store, opts.group_rank, opts.group_size, opts.group_id, opts.timeout
    if distributed.HAS_PYTHON_BACKENDS:
        return Backend(*arguments)
    backends = distributed.backends_being_made()
    # torch would drop the other backends without a word, and send every tensor to this one.
    if len(set(backends.values())) > 1:
        asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
        raise ConfigError(
            f"the backends {asked!r} in one process group need torch 2.16 or later, and this is "
            f"{torch.__version__}; give {NAME!r} a group of its own with new_group(backend=)"
        )
    return ProcessGroup(opts.store, Collectives(*arguments), list(map(torch.device, backends)))


class Backend(Collectives, c10d.Backend):
    def __init__(
        self, store: StoreAdapter, rank: int, size: int, name: str, timeout: timedelta
    ) -> None:
        c10d.Backend.__init__(self, rank, size)
        Collectives.__init__(self, store, rank, size, name, timeout)
        self._options = c10d.Backend.Options(NAME, timeout)

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.group.rank not in ranks:
            return None
        rank = ranks.index(self.group.rank)
        return Backend(
            StoreAdapter(store, has_unique_names=True),
            rank,
            len(ranks),
            opts.group_name,
            distributed.get_timeout(opts),
        )

    def perform_nocolor_split(self, device: torch.device) -> None:
        """With a ``device_id``, torch tells of each new group that leaves this rank out."""

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        distributed.set_timeout(self._options, timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.count
