"""The backend of Ray's collective groups. Importing this module registers it."""

from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.collective import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import (
    AllReduceOptions,
    BroadcastOptions,
    ReduceOptions,
    ReduceScatterOptions,
)

from tensorway._collective.group import Group

_NAME = "TENSORWAY"
_KV_NAMESPACE = "tensorway"


class _Meeting:
    """Ray's key-value store as a rendezvous. Like actors' names, groups' are per Ray namespace."""

    def __init__(self) -> None:
        self._prefix = f"{ray.get_runtime_context().namespace}/"
        self._seen: dict[str, bytes | None] = {}

    def _read(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(
            self._prefix + key, namespace=_KV_NAMESPACE
        )
        return value

    def set(self, key: str, value: bytes) -> None:
        self._seen[key] = value
        internal_kv._internal_kv_put(self._prefix + key, value, namespace=_KV_NAMESPACE)

    def get(self, key: str) -> bytes | None:
        self._seen[key] = self._read(key)
        return self._seen[key]

    def clear(self) -> None:
        """Deletes what this rank has seen, unless a later group of the name has replaced it."""
        for key, value in self._seen.items():
            if value is not None and self._read(key) == value:
                internal_kv._internal_kv_del(self._prefix + key, namespace=_KV_NAMESPACE)


class RayGroup(BaseGroup):
    """Ray wraps each argument in a list with an entry for each of the process's devices."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        meeting = _Meeting()
        try:
            self._group = Group(rank, world_size, meeting, name=group_name)
        except BaseException:
            # On every rank, since rank 0 may be the one that has died.
            meeting.clear()
            raise
        if rank == 0:
            meeting.clear()

    @classmethod
    def backend(cls) -> str:
        return _NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._group.close()

    def allreduce(self, tensor: Any, allreduce_options: Any = AllReduceOptions) -> None:
        self._group.allreduce(_only(tensor), allreduce_options.reduceOp)

    def barrier(self, barrier_options: Any = None) -> None:
        self._group.barrier()

    def reduce(self, tensor: Any, reduce_options: Any = ReduceOptions) -> None:
        self._group.reduce(_only(tensor), reduce_options.root_rank, reduce_options.reduceOp)

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        self._group.allgather(_only(tensor_list), _only(tensor))

    def broadcast(self, tensor: Any, broadcast_options: Any = BroadcastOptions) -> None:
        self._group.broadcast(_only(tensor), broadcast_options.root_rank)

    def reducescatter(
        self, tensor: Any, tensor_list: Any, reducescatter_options: Any = ReduceScatterOptions
    ) -> None:
        self._group.reducescatter(_only(tensor), _only(tensor_list), reducescatter_options.reduceOp)

    def send(self, tensor: Any, send_options: Any) -> None:
        self._group.send(_only(tensor), send_options.dst_rank)

    def recv(self, tensor: Any, recv_options: Any) -> None:
        self._group.recv(_only(tensor), recv_options.src_rank)


def _only(entries: list[Any]) -> Any:
    return entries[0] if len(entries) == 1 else entries


register_collective_backend(_NAME, RayGroup)
