"""Puts collectives into a graph.

Ray skips a task whose input is an error, and the other ranks would wait for it. So each input
first passes a task that does nothing, whose channel hands an error on as an ordinary value.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray.dag import ClassMethodNode
from ray.exceptions import RayTaskError
from ray.experimental.channel.common import ChannelInterface, ChannelOutputType

from tensorway._collective.operands import op_name
from tensorway._compat.ray import graphs
from tensorway._errors import ConfigError
from tensorway.ray._driver_ops import checks, ops
from tensorway.ray._driver_ops.flat_value import Input
from tensorway.ray.dag import _group

# For each graph, by its input node: collectives over the same actors share one group.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], _group.GraphCommunicator]]
_groups = weakref.WeakKeyDictionary()


@dataclass
class _Failed:
    error: RayTaskError


def _pass_on(actor: object, value: Any) -> Any:
    return value


class _ErrorAsValueChannel(ChannelInterface, ChannelOutputType):
    """A channel within one actor, and its own type. Ray closes a copy of it at teardown."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._value: Any = None

    def create_channel(self, *args: Any, **kwargs: Any) -> "_ErrorAsValueChannel":
        return self

    def ensure_registered_as_writer(self) -> None:
        pass

    def ensure_registered_as_reader(self) -> None:
        pass

    def write(self, value: Any, timeout: float | None = None) -> None:
        self._value = _Failed(value) if isinstance(value, RayTaskError) else value

    def read(self, timeout: float | None = None) -> Any:
        value, self._value = self._value, None
        _group.lookup(self._key)  # After a teardown this raises, which ends Ray's loop.
        return value

    def close(self) -> None:
        _group.leave(self._key)


class _Operation(graphs.operation_base()):  # type: ignore[misc]
    def __init__(self, call: ops.Call, nodes: list[Any], members: _group.GraphCommunicator) -> None:
        super().__init__([nodes], call, members)
        self._call, self._key = call, members._key

    def execute(self, value: Any) -> Any:
        group = _group.lookup(self._key)
        try:
            if (small := ops.allreduce_small(group, self._call, value)) is not None:
                return small
            result = ops.run(group, self._call, self._read(value, group.rank))
        except RayTaskError as error:
            # Returned, it reaches the driver as it would have without a collective in between.
            return error.with_traceback(None)
        return value if result is None else result.value()

    def _read(self, value: Any, rank: int) -> Input | Exception | None:
        if isinstance(value, _Failed):
            return value.error
        try:
            return Input(value) if self._call.reads(rank) else None
        except Exception as error:
            return error


def _bind(kind: ops.Kind, nodes: Any, **given: Any) -> list[Any]:
    inputs = checks.listed("nodes", nodes, ClassMethodNode, "a bound method of an actor")
    actors = [graphs.actor_of(node) for node in inputs]
    if None in actors:
        raise ConfigError(f"the actor of nodes[{actors.index(None)}] was not made with .remote()")
    checks.distinct_actors("the actor of nodes", actors)
    root = checks.root_rank(given["root"], "nodes", inputs) if "root" in given else None
    op = op_name(given["op"]) if "op" in given else None
    call = ops.Call(kind, root, op, given.get("device"))

    shared = _groups.setdefault(graphs.input_of(inputs[0]), {})
    members = shared.setdefault(tuple(actors), _group.GraphCommunicator(actors))
    guarded = []
    for actor, node in zip(actors, inputs, strict=True):
        guarded.append(actor.__ray_call__.bind(_pass_on, node))
        guarded[-1].type_hint = _ErrorAsValueChannel(members._key)
    operation = _Operation(call, guarded, members)
    graphs.forget_with(operation)
    return [graphs.collective_node(f"tensorway.{kind}", node, operation) for node in guarded]


class _Broadcast:
    def bind(self, root: Any, nodes: Sequence[Any], *, device: object = None) -> list[Any]:
        """Gives every rank a copy of any value. ``root`` is one of ``nodes``, or its index.

        What the other nodes return is ignored. ``device`` says where torch tensors land, as in
        :func:`tensorway.get`.
        """
        return _bind("broadcast", nodes, root=root, device=device)


class _Reduce:
    def bind(self, root: Any, nodes: Sequence[Any], op: Any = "sum") -> list[Any]:
        """Gives the root the reduction of all values, and each other rank its own value back."""
        return _bind("reduce", nodes, root=root, op=op)


class _Gather:
    def bind(self, root: Any, nodes: Sequence[Any]) -> list[Any]:
        """Like ``allgather`` for the root. Each other rank gets its own value back."""
        return _bind("gather", nodes, root=root)


class _AllReduce:
    def bind(self, nodes: Sequence[Any], op: Any = "sum") -> list[Any]:
        """Gives every rank the reduction of all values, with the same bits."""
        return _bind("allreduce", nodes, op=op)


class _AllGather:
    def bind(self, nodes: Sequence[Any]) -> list[Any]:
        """Gives every rank all values, joined along the first dimension."""
        return _bind("allgather", nodes)


class _ReduceScatter:
    def bind(self, nodes: Sequence[Any], op: Any = "sum") -> list[Any]:
        """Splits the rows of the reduction of all values evenly between the ranks."""
        return _bind("reducescatter", nodes, op=op)


broadcast, reduce, gather = _Broadcast(), _Reduce(), _Gather()
allreduce, allgather, reducescatter = _AllReduce(), _AllGather(), _ReduceScatter()
