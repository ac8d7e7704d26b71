"""Each library's own best call for each collective, bound to its arguments ahead of the timing."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeAlias

import tensorway as tw
from tensorway_bench._suites._collectives._buffers import Buffers

Call: TypeAlias = Callable[[], object]


class Library(Protocol):
    def barrier(self) -> object: ...

    def bind(self, operation: str, buffers: Buffers) -> Call: ...


def _neighbours(rank: int, ranks: int) -> tuple[int, int]:
    return (rank + 1) % ranks, (rank - 1) % ranks


class Native:
    def __init__(self, group: tw.Group) -> None:
        self._group = group

    def barrier(self) -> object:
        return self._group.barrier()

    def bind(self, operation: str, buffers: Buffers) -> Call:
        group, out, array = self._group, buffers.output, buffers.input
        if operation != "sendrecv":
            return partial(getattr(group, operation), *((out,) if out is array else (out, array)))
        after, before = _neighbours(group.rank, group.world_size)

        def sendrecv() -> None:
            sending = group.isend(array, after)
            group.recv(out, before)
            sending.wait()

        return sendrecv


class Torch:
    def __init__(self, backend: str) -> None:
        import torch.distributed

        self._torch: Any = torch
        self._group = self._torch.distributed.new_group(backend=backend)

    def barrier(self) -> object:
        return self._torch.distributed.barrier(self._group)

    def bind(self, operation: str, buffers: Buffers) -> Call:
        dist, group = self._torch.distributed, self._group
        outs, parts = map(self._torch.from_numpy, (buffers.output, buffers.input))
        out, tensor = outs.view(-1), parts.view(-1)
        after, before = _neighbours(dist.get_rank(), dist.get_world_size())

        def sendrecv(group: object) -> None:
            sending = dist.isend(tensor, after, group)
            dist.recv(out, before, group)
            sending.wait()

        # Newer releases have renamed these two, and warn of the old names.
        allgather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        reducescatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        function, *arguments = {
            "allreduce": (dist.all_reduce, tensor),
            "broadcast": (dist.broadcast, tensor, 0),
            "reduce": (dist.reduce, tensor, 0),
            "allgather": (allgather, out, tensor),
            "reducescatter": (reducescatter, out, tensor),
            "gather": (dist.gather, tensor, list(outs) or None, 0),
            "scatter": (dist.scatter, out, list(parts) or None, 0),
            "alltoall": (dist.all_to_all_single, out, tensor),
            "sendrecv": (sendrecv,),
        }[operation]
        return partial(function, *arguments, group=group)


class Mpi:
    def __init__(self, mpi: Any) -> None:
        self._in_place, self._world = mpi.IN_PLACE, mpi.COMM_WORLD

    def barrier(self) -> object:
        return self._world.Barrier()

    def bind(self, operation: str, buffers: Buffers) -> Call:
        world, out, array = self._world, buffers.output, buffers.input
        after, before = _neighbours(world.rank, world.size)
        function, *arguments = {
            "allreduce": (world.Allreduce, self._in_place, array),
            "broadcast": (world.Bcast, array),
            "reduce": (world.Reduce, *((array, None) if world.rank else (self._in_place, array))),
            "allgather": (world.Allgather, array, out),
            "reducescatter": (world.Reduce_scatter_block, array, out),
            "gather": (world.Gather, array, None if world.rank else out),
            "scatter": (world.Scatter, None if world.rank else array, out),
            "alltoall": (world.Alltoall, array, out),
            "sendrecv": (world.Sendrecv, array, after, 0, out, before),
        }[operation]
        return partial(function, *arguments)
