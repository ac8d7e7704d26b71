"""A group of processes, and its calls."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self, final

from tensorway import _native
from tensorway._collective.nccl.offload import NcclOffload
from tensorway._collective.operands import rank_number, split
from tensorway._collective.rendezvous import KeyValueStore, StoreAdapter
from tensorway._collective.work import Work
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds


@final
class Group:
    """One rank of a group of processes that run collectives and send each other messages.

        with tw.Group(rank, world_size, "node-0:29500") as group:
            group.allreduce(gradients, op="avg")

    Every rank must make the same collective calls in the same order. Wherever a tensor goes, a
    numpy array or a list of tensors may go too, and a list is one operation. With
    ``async_op=True`` a collective returns a :class:`Work` at once. A tensor may be on a GPU or
    another accelerator: the call then follows what is queued on the current stream.

    A call that fails breaks the group for good, on every rank. The processes can form another.
    Only a message that times out before it has been matched fails alone.

    Args:
        rank: This process's number, from 0.
        world_size: The number of ranks. The group has formed once all have come.
        rendezvous: ``"host:port"``, where rank 0 listens, or a store with ``set`` and ``get``.
        name: Keeps apart groups that form at the same rendezvous, and shows in errors.
        timeout: The seconds that forming may take, and the default for each call. By default,
            the setting of that name.
    """

    __module__ = "tensorway"
    __slots__ = ("__weakref__", "_group", "_name", "_offload", "_rank", "_world_size")

    def __init__(
        self,
        rank: int,
        world_size: int,
        rendezvous: str | KeyValueStore,
        *,
        name: str = "default",
        timeout: Seconds | None = None,
    ) -> None:
        self._form(rank, world_size, rendezvous, name, timeout, None)

    def _form(
        self,
        rank: int,
        world_size: int,
        rendezvous: str | KeyValueStore,
        name: str,
        timeout: Seconds | None,
        cancel: _native.Cancel | None,
    ) -> None:
        self._rank, self._name = rank_number("rank", rank), name
        self._world_size = rank_number("world_size", world_size)
        place = (
            rendezvous if isinstance(rendezvous, str | StoreAdapter) else StoreAdapter(rendezvous)
        )
        limit = seconds("timeout", timeout)
        self._offload = NcclOffload(self._rank, self._world_size)
        self._group = _native.Group(
            process.node(), rank, world_size, place, name, limit, cancel, self._offload
        )

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._world_size

    def allreduce(
        self,
        tensor: Any,
        op: Any = "sum",
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Reduces ``tensor`` over all ranks, in place. Every rank gets the same bits.

        ``op`` is ``sum``, ``product``, ``min``, ``max``, ``avg``, ``band``, ``bor`` or ``bxor``,
        or a ``ReduceOp`` of torch or Ray.
        """
        work = self._group.call("allreduce", None, tensor, op, None, async_op, timeout)
        return Work(work, self) if async_op else None

    def _allreduce_into(self, out: Any, tensor: Any, op: Any, *, timeout: Seconds | None) -> None:
        """An allreduce that only reads ``tensor``. Other ranks may work in place."""
        self._group.call("allreduce", out, tensor, op, None, False, timeout)

    def broadcast(
        self, tensor: Any, root: int = 0, *, async_op: bool = False, timeout: Seconds | None = None
    ) -> Work | None:
        """Copies the root's ``tensor`` into every other rank's."""
        work = self._group.call("broadcast", None, tensor, None, root, async_op, timeout)
        return Work(work, self) if async_op else None

    def reduce(
        self,
        tensor: Any,
        root: int = 0,
        op: Any = "sum",
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Reduces every rank's ``tensor`` into the root's. The others' do not change."""
        work = self._group.call("reduce", None, tensor, op, root, async_op, timeout)
        return Work(work, self) if async_op else None

    def allgather(
        self, out: Any, tensor: Any, *, async_op: bool = False, timeout: Seconds | None = None
    ) -> Work | None:
        """Fills ``out`` with every rank's ``tensor``, in the order of the ranks.

        ``out`` is a list with an entry for each rank, or one tensor with room for all.
        """
        work = self._group.call("allgather", out, tensor, None, None, async_op, timeout)
        return Work(work, self) if async_op else None

    def reducescatter(
        self,
        out: Any,
        tensor: Any,
        op: Any = "sum",
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Fills ``out`` with the reduction of this rank's part of every rank's ``tensor``.

        ``tensor`` is a list with an entry for each rank, or one tensor that holds all the parts.
        """
        work = self._group.call("reducescatter", out, tensor, op, None, async_op, timeout)
        return Work(work, self) if async_op else None

    def gather(
        self,
        out: Any,
        tensor: Any,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Like :meth:`allgather`, for the root alone. The others' ``out`` may be ``None``."""
        work = self._group.call("gather", out, tensor, None, root, async_op, timeout)
        return Work(work, self) if async_op else None

    def scatter(
        self,
        out: Any,
        tensor: Any,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Fills ``out`` with this rank's part of the root's ``tensor``.

        That is a list with an entry for each rank, or one tensor that holds all the parts. The
        others' may be ``None``.
        """
        work = self._group.call("scatter", out, tensor, None, root, async_op, timeout)
        return Work(work, self) if async_op else None

    def alltoall(
        self,
        out: Any,
        tensor: Any,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Work | None:
        """Sends part ``r`` of ``tensor`` to rank ``r``, and fills part ``r`` of ``out`` from it.

        Each is a list with an entry for each rank, or one tensor that is split along its first
        dimension, evenly or by the given sizes.
        """
        try:
            outs = split(out, "out", output_split_sizes, self._world_size)
            parts = split(tensor, "tensor", input_split_sizes, self._world_size)
        except Exception:
            self._group.skip()
            raise
        work = self._group.call("alltoall", outs, parts, None, None, async_op, timeout)
        return Work(work, self) if async_op else None

    def barrier(self, *, async_op: bool = False, timeout: Seconds | None = None) -> Work | None:
        """Waits until every rank has called it."""
        work = self._group.call("barrier", None, None, None, None, async_op, timeout)
        return Work(work, self) if async_op else None

    def send(self, tensor: Any, dst: int, tag: int = 0, *, timeout: Seconds | None = None) -> None:
        """Sends ``tensor`` to rank ``dst``. It may block until that rank asks for it."""
        self._group.call("send", None, tensor, tag, dst, False, timeout)

    def recv(
        self, tensor: Any, src: int | None = None, tag: int = 0, *, timeout: Seconds | None = None
    ) -> int:
        """Fills ``tensor`` with the oldest message that has this tag, from ``src`` or any rank.

        Returns:
            The rank that sent it.
        """
        sender: int = self._group.call("recv", None, tensor, tag, src, False, timeout)
        return sender

    def isend(self, tensor: Any, dst: int, tag: int = 0, *, timeout: Seconds | None = None) -> Work:
        """Starts a :meth:`send` in the background. Its timeout counts as in :meth:`irecv`."""
        return Work(self._group.call("send", None, tensor, tag, dst, True, timeout), self)

    def irecv(
        self, tensor: Any, src: int | None = None, tag: int = 0, *, timeout: Seconds | None = None
    ) -> Work:
        """Starts a :meth:`recv` in the background.

        ``timeout`` counts from now. Without one, the group's counts from :meth:`Work.wait`, so a
        receive can stay posted for as long as it is not needed.
        """
        return Work(self._group.call("recv", None, tensor, tag, src, True, timeout), self)

    def abort(self, reason: str = "") -> None:
        """Breaks the group, from any thread.

        On every rank, calls that are under way and all later ones raise `PeerLostError`.
        """
        self._group.abort(str(reason))

    def close(self) -> None:
        """Leaves the group and frees what it holds, as dropping it does.

        This rank's unfinished calls fail. The others can finish whatever it has completed.
        """
        self._group.close()
        self._offload.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group cannot be pickled: each process makes its own")

    def __repr__(self) -> str:
        return f"<tensorway.Group {self._name!r}, rank {self._rank} of {self._world_size}>"
