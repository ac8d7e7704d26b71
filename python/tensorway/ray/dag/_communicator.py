"""A communicator for Ray's own collective nodes."""

import weakref
from typing import Any, final

from tensorway._compat.ray import graphs
from tensorway._errors import PeerLostError
from tensorway.ray._driver_ops.group import ActorGroup
from tensorway.ray.dag import _group

# The communicators that a graph is using in this actor, each with what will close it.
_running: dict[str, "weakref.finalize[Any, Any]"] = {}


@final
class Communicator(_group.GraphCommunicator):
    """Runs Ray's own ``allreduce``, ``allgather`` and ``reducescatter`` nodes, on any actors.

        from ray.experimental.collective import allreduce

        results = allreduce.bind(computes, transport=dag.Communicator(workers))

    The order of ``actors`` gives the ranks. If a task before one of these nodes raises, the other
    ranks hear of it only when that actor reaches its next collective. The nodes of this package
    tell them at once.
    """

    __module__ = "tensorway.ray.dag"

    def allreduce(self, send_buf: Any, recv_buf: Any, op: Any = "sum") -> None:
        self._synchronize("allreduce", send_buf).call("_allreduce_into", recv_buf, send_buf, op)

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        self._synchronize("allgather", send_buf).call("allgather", recv_buf, send_buf)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: Any = "sum") -> None:
        self._synchronize("reducescatter", send_buf).call("reducescatter", recv_buf, send_buf, op)

    def _synchronize(self, kind: str, tensor: Any) -> ActorGroup:
        """Waits until every rank is at this very node, in this very execution.

        Ray skips the node on a rank whose input is an error, and tells nobody. That rank then
        turns up further along, and those that it has left behind give up their call.
        """
        group, task = _group.lookup(self._key), graphs.running_task()
        if self._key not in _running:
            _running[self._key] = weakref.finalize(task, _end, self._key)
        mine = list(graphs.position(task))
        while min(everyone := group.exchange(*mine)) != (furthest := max(everyone)):
            if mine != furthest:
                rank = everyone.index(furthest)
                raise PeerLostError(
                    f"rank {rank}, {group.members[rank]}, skipped this {kind}, since its input "
                    "was an error or not a tensor"
                )
        failure = None
        if tensor.is_meta or tensor.is_sparse:
            failure = TypeError(f"{kind} takes dense tensors")
        group.agree(failure, [kind, f"{tensor.dtype} {list(tensor.shape)}"])
        return group

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray never destroys a communicator that it was given. The one sign of a teardown that a
        # waiting rank gets is that the graph's tasks are sent to it again, to be cancelled.
        self.__dict__.update(state)
        graphs.track_tasks()
        if ending := _running.get(self._key):
            ending()


def _end(key: str) -> None:
    del _running[key]
    _group.leave(key)
