"""The backend of Ray's collective groups. Importing this module registers it."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import (
    AllReduceOptions,
    BroadcastOptions,
    ReduceOptions,
    ReduceScatterOptions,
)

from tensorway._collective.errors import as_runtime_error
from tensorway._compat.ray.backports import register_collective_backend
from tensorway._errors import Error, UnsendableError
from tensorway.ray import _rendezvous

_NAME = "TENSORWAY"

_T = TypeVar("_T")


class RayGroup(BaseGroup):
    """Ray wraps each argument in a list with an entry for each of the process's devices."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        # Like actors' names, groups' are per Ray namespace.
        scope = ray.get_runtime_context().namespace
        self._group = _call(_rendezvous.join, rank, world_size, group_name, scope=scope)

    @classmethod
    def backend(cls) -> str:
        return _NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._group.close()

    def allreduce(self, tensor: Any, allreduce_options: Any = AllReduceOptions) -> None:
        _call(self._group.allreduce, _only(tensor), allreduce_options.reduceOp)

    def barrier(self, barrier_options: Any = None) -> None:
        _call(self._group.barrier)

    def reduce(self, tensor: Any, reduce_options: Any = ReduceOptions) -> None:
        _call(self._group.reduce, _only(tensor), reduce_options.root_rank, reduce_options.reduceOp)

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        _call(self._group.allgather, _only(tensor_list), _only(tensor))

    def broadcast(self, tensor: Any, broadcast_options: Any = BroadcastOptions) -> None:
        _call(self._group.broadcast, _only(tensor), broadcast_options.root_rank)

    def reducescatter(
        self, tensor: Any, tensor_list: Any, reducescatter_options: Any = ReduceScatterOptions
    ) -> None:
        _call(
            self._group.reducescatter,
            _only(tensor),
            _only(tensor_list),
            reducescatter_options.reduceOp,
        )

    def send(self, tensor: Any, send_options: Any) -> None:
        self._message(self._group.send, _only(tensor), send_options.dst_rank)

    def recv(self, tensor: Any, recv_options: Any) -> None:
        self._message(self._group.recv, _only(tensor), recv_options.src_rank)

    def _message(self, call: Callable[..., object], tensor: Any, peer: int) -> None:
        try:
            _call(call, tensor, peer)
        except UnsendableError as error:
            # The peer's call would otherwise wait for its timeout.
            self._group.abort(str(error))
            raise


def _call(call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    try:
        return call(*args, **kwargs)
    except Error as error:
        raise as_runtime_error(error) from None


def _only(entries: list[Any]) -> Any:
    return entries[0] if len(entries) == 1 else entries


register_collective_backend(_NAME, RayGroup)
