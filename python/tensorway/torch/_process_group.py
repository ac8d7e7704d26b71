"""The backend as a whole process group, for a torch that cannot take a backend written in Python.

torch's Python code calls these methods directly, and its C++ code reaches those that DDP and the
functional collectives use. So this class also does what torch's binding would: it fills in the
options, and accepts the short forms of the calls.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from tensorway._collective.rendezvous import StoreAdapter
from tensorway._compat.torch import distributed
from tensorway._compat.torch.distributed import c10d
from tensorway.torch._collectives import NAME, Collectives
from tensorway.torch._work import Work

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
"""For each argument of a call's short form, the field of its options."""


def _collective(name: str, kind: str, depths: tuple[int, ...], *short: str) -> Callable[..., Work]:
    """A method that calls `name` of `Collectives`.

    Args:
        kind: The start of the name of its class of options.
        depths: For each argument before the options, how many lists deep its tensors lie.
        short: What may follow those in place of the options, as in ``broadcast(tensor, root)``.
    """
    options, call, count = getattr(c10d, f"{kind}Options"), getattr(Collectives, name), len(depths)
    keys = *short, "timeout"

    def method(self: "ProcessGroup", *args: Any, opts: Any = None, **named: Any) -> Work:
        if len(args) == count + 1 and isinstance(args[-1], options):
            args, opts = args[:-1], args[-1]
        elif opts is None:
            opts = options()
            for key, value in (dict(zip(keys, args[count:], strict=False)) | named).items():
                if key not in keys:
                    raise TypeError(f"{name} got an unexpected argument {key!r}")
                if value is not None:
                    setattr(opts, _FIELDS[key], value)
            args = tuple(map(_nest, args, depths))
        # torch's C++ callers cannot do without a `Work`.
        return call(self._calls, *args, opts) or Work(None, _flat(args[:1]), None)

    return method


def _nest(argument: Any, depth: int) -> Any:
    """Adds the outer lists that a short form leaves out. An empty list stays as it is."""
    inner = argument
    while isinstance(inner, list | tuple):
        if not inner:
            return argument
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        argument = [argument]
    return argument


def _flat(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    return [tensor for entry in nested for tensor in _flat(entry)]


class ProcessGroup(distributed.OwnBackend):
    def __init__(self, store: c10d.Store, calls: Collectives, devices: list[torch.device]) -> None:
        super().__init__(store, calls.group.rank, calls.group.world_size, devices)
        self._calls, self._splits = calls, 0

    allreduce = _collective("allreduce", "Allreduce", (1,), "op")
    allreduce_coalesced = _collective("allreduce_coalesced", "AllreduceCoalesced", (1,))
    broadcast = _collective("broadcast", "Broadcast", (1,), "root")
    reduce = _collective("reduce", "Reduce", (1,), "root", "op")
    allgather = _collective("allgather", "Allgather", (2, 1))
    allgather_coalesced = _collective("allgather_coalesced", "Allgather", (2, 1))
    all_gather_single = _collective("all_gather_single", "Allgather", (0, 0))
    all_gather_single_coalesced = _collective("all_gather_single_coalesced", "Allgather", (1, 1))
    reduce_scatter = _collective("reduce_scatter", "ReduceScatter", (1, 2), "op")
    reduce_scatter_single = _collective("reduce_scatter_single", "ReduceScatter", (0, 0))
    reduce_scatter_single_coalesced = _collective(
        "reduce_scatter_single_coalesced", "ReduceScatter", (1, 1)
    )
    gather = _collective("gather", "Gather", (2, 1), "root")
    gather_single = _collective("gather_single", "Gather", (0, 0))
    scatter = _collective("scatter", "Scatter", (1, 2), "root")
    alltoall = _collective("alltoall", "AllToAll", (1, 1))
    all_to_all_single = _collective("all_to_all_single", "AllToAll", (0, 0, 0, 0))
    barrier = _collective("barrier", "Barrier", ())

    # These are the names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any call that runs out of time names every rank that is missing."""
        self.barrier(timeout).wait()

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> Work:
        return self._calls.send(tensors, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> Work:
        return self._calls.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> Work:
        return self._calls.recv_anysource(tensors, tag)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> "ProcessGroup | None":
        self._splits += 1
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self.group_name}:split:{self._splits}:{ranks}"
        store = c10d.PrefixStore(f"{name}/", self.get_group_store())
        calls = Collectives(
            StoreAdapter(store, has_unique_names=True),
            ranks.index(self.rank()),
            len(ranks),
            name,
            timeout or self._calls.timeout,
        )
        group = ProcessGroup(store, calls, device_types or self._device_types)
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self.group_desc}:split")
        return group

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._calls.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls.count

    def abort(self) -> None:
        self._calls.abort()

    def shutdown(self) -> None:
        self._calls.shutdown()
