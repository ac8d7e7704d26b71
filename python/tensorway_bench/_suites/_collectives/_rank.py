"""One rank of the benchmark."""

import importlib
import os
import socket
import time

import tensorway as tw
from tensorway.cli._common.units import MIB
from tensorway_bench._suites._collectives._buffers import Buffers
from tensorway_bench._suites._collectives._libraries import Library, Native, Torch

# A turn goes through this much memory, well beyond a last-level cache, in at most so many calls.
_TURN_BYTES = 128 * MIB
_TURN_CALLS = 32


def calls_per_turn(nbytes: int) -> int:
    return min(max(_TURN_BYTES // nbytes, 1), _TURN_CALLS)


class Rank:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._turns = rank, ranks, 0
        self.libraries: dict[str, Library] = {}
        self._work: tuple[str, int] | None = None
        self._buffers: list[Buffers] = []

    def free_port(self, address: str) -> int:
        with socket.create_server((address, 0)) as probe:
            return int(probe.getsockname()[1])

    def join(self, peers: list[str], interface: str, native: str, store: str) -> None:
        if "tensorway" in peers:
            self.libraries["tensorway"] = Native(tw.Group(self._rank, self._ranks, native))
        backends = {"gloo": "gloo", "tensorway_torch": "tensorway", "idle_backend": "idle"}
        if chosen := [peer for peer in peers if peer in backends]:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun does.
            dist = importlib.import_module("torch.distributed")
            importlib.import_module("tensorway.torch")  # Before 2.14, torch does not find it.
            if "idle_backend" in chosen:
                importlib.import_module(f"{__package__}._idle_backend")
            dist.init_process_group(
                "gloo", f"tcp://{store}", rank=self._rank, world_size=self._ranks
            )
            self.libraries |= {peer: Torch(backends[peer]) for peer in chosen}

    def turn(self, peer: str, operation: str, nbytes: int) -> list[float]:
        """Makes calls back to back, each on buffers of its own, and then checks them all."""
        if self._work != (operation, nbytes):
            self._work, self._buffers = (operation, nbytes), []
            for _ in range(calls_per_turn(nbytes)):
                self._buffers.append(Buffers(operation, nbytes, self._rank, self._ranks))
        library, clock, seconds = self.libraries[peer], time.perf_counter, []
        self._turns += 1
        for index, buffers in enumerate(self._buffers):
            buffers.fill((self._turns + index) % 251)
        calls = [library.bind(operation, buffers) for buffers in self._buffers]
        # A rank may fall asleep in the first, and leave it late.
        library.barrier()
        library.barrier()
        for call in calls:
            start = clock()
            call()
            seconds.append(clock() - start)
        # No rank's checking may take a core from another that is still being timed.
        library.barrier()
        for buffers in self._buffers if peer != "idle_backend" else ():
            buffers.check()
        return seconds
