"""torch's calls, as calls of a group."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from tensorway._collective.group import Group
from tensorway._collective.rendezvous import StoreAdapter
from tensorway._collective.work import Work as Call
from tensorway._errors import Error
from tensorway.torch import _lists, _sparse
from tensorway.torch._errors import for_torch
from tensorway.torch._work import CompletionQueue, Work

NAME = "tensorway"

_Tensors: TypeAlias = list[Tensor]

# Looking an op up costs a tenth of asking torch for its name.
_OPS = {
    getattr(dist.ReduceOp, name.upper()).value: name
    for name in ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")
}
_SUM = dist.ReduceOp.SUM


def _op(opts: Any) -> Any:
    # Comparing costs a third of reading the op.
    return "sum" if (op := opts.reduceOp) == _SUM else _OPS.get(op.op.value, op.op)


def _only(entries: list[Any]) -> Any:
    """torch wraps each argument in a list with an entry for each of the process's devices."""
    return entries[0] if len(entries) == 1 else entries


def _are_uneven(parts: _Tensors) -> bool:
    return len({part.numel() for part in parts}) > 1


def _by_rank(wholes: _Tensors, size: int) -> list[Any]:
    """For each rank, its part of each tensor. The group refuses parts that are not equal."""
    rows = [whole.detach() for whole in wholes]
    rows = [whole.view(-1) if whole.is_contiguous() else whole for whole in rows]
    return [list(parts) for parts in zip(*(row.tensor_split(size) for row in rows), strict=True)]


class Collectives:
    """torch calls these methods by name. One that is not asynchronous gives no `Work`."""

    def __init__(
        self, store: StoreAdapter, rank: int, size: int, name: str, timeout: timedelta
    ) -> None:
        try:
            self.group = Group(rank, size, store, name=name, timeout=timeout)
        except Error as error:
            raise for_torch(error) from None
        self._call, self._queue = self.group._group.call, CompletionQueue()
        self._latest: Call | None = None
        self.timeout, self.count = timeout, 0

    def _limit(self, opts: Any) -> timedelta | None:
        timeout: timedelta = opts.timeout
        return timeout if timeout.days >= 0 else None

    def _run(
        self, opts: Any, outputs: _Tensors, call: Callable[..., Call | None], *args: Any
    ) -> Work | None:
        self.count += 1
        try:
            started = call(*args, async_op=opts.asyncOp, timeout=self._limit(opts))
        except Error as error:
            raise for_torch(error) from None
        if started is None:
            return None
        self._latest = started
        return Work(started, outputs, self._queue)

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        """A failure in here counts as this rank's next collective, so the other ranks notice it."""
        try:
            yield
        except Exception as error:
            self.group._group.skip()
            raise for_torch(error) if isinstance(error, Error) else error from None

    def _finish_earlier_calls(self) -> None:
        """Call it before torch touches a call's tensors, which an earlier call may be writing."""
        with contextlib.suppress(Error):
            if self._latest is not None:
                self._latest.wait()

    def _single(self, call: str, *lists: list[Any]) -> None:
        if max(map(len, lists)) > 1:
            with self._preparing():
                for entries in lists:
                    _lists.single(entries, call)

    def _run_blocking(self, kind: str, tensor: Tensor, op: Any, root: Any, opts: Any) -> None:
        """Like `_run` for the commonest calls, to which the layers in between would add a fifth."""
        self.count += 1
        timeout = opts.timeout
        try:
            self._call(kind, None, tensor, op, root, False, timeout if timeout.days >= 0 else None)
        except Error as error:
            raise for_torch(error) from None

    def allreduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        if len(tensors) == 1 and not opts.asyncOp and not tensors[0].is_sparse:
            self._run_blocking("allreduce", tensors[0], _op(opts), None, opts)
            return None
        if len(tensors) > 1:
            self._finish_earlier_calls()
            with self._preparing():
                _lists.fold(tensors, _op(opts))
        if tensors[0].is_sparse and _op(opts) == "sum":
            return self._allreduce_sparse(tensors, opts)
        return self._run(opts, tensors, self.group.allreduce, _only(tensors), _op(opts))

    def _allreduce_sparse(self, tensors: _Tensors, opts: Any) -> Work:
        self._finish_earlier_calls()
        try:
            _sparse.allreduce(self.group, tensors, self._limit(opts))
        except Error as error:
            raise for_torch(error) from None
        return Work(None, tensors, self._queue)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work | None:
        return self._run(opts, tensors, self.group.allreduce, tensors, _op(opts))

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work | None:
        if len(tensors) > 1 or opts.rootTensor:
            self._finish_earlier_calls()
            with self._preparing():
                _lists.spread(tensors, opts.rootTensor, opts.rootRank == self.group.rank)
        elif tensors and not opts.asyncOp:
            self._run_blocking("broadcast", tensors[0], None, opts.rootRank, opts)
            return None
        return self._run(opts, tensors, self.group.broadcast, _only(tensors), opts.rootRank)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        self._single("reduce", tensors)
        call = self.group.reduce
        return self._run(opts, tensors, call, _only(tensors), opts.rootRank, _op(opts))

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work | None:
        if len(inputs) > 1 or len(outputs) > 1:
            with self._preparing():
                _lists.check_alike(inputs)
                by_rank = _lists.by_rank(outputs, inputs, self.group.world_size)
            flat = [output for parts in outputs for output in parts]
            return self._run(opts, flat, self.group.allgather, by_rank, inputs * len(inputs))
        parts, tensor = _only(outputs), _only(inputs)
        if _are_uneven(parts):
            storage = tensor.untyped_storage()
            if not tensor.is_cpu and any(part.untyped_storage() is storage for part in parts):
                self._finish_earlier_calls()
                tensor = tensor.clone()  # On a device, an alltoall cannot work in place.
            return self._run(opts, parts, self.group.alltoall, parts, [tensor] * len(parts))
        return self._run(opts, parts, self.group.allgather, parts, tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._run(opts, [output], self.group.allgather, output, tensor)

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any
    ) -> Work | None:
        flat = [output for parts in outputs for output in parts]
        return self._run(opts, flat, self.group.allgather, outputs, inputs)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work | None:
        parts = _by_rank(outputs, self.group.world_size)
        return self._run(opts, outputs, self.group.allgather, parts, inputs)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work | None:
        self._single("reduce_scatter", outputs, inputs)
        output, parts = _only(outputs), _only(inputs)
        if len(parts) == self.group.world_size and _are_uneven(parts):
            return self._reduce_scatter_uneven(output, parts, opts)
        return self._run(opts, outputs, self.group.reducescatter, output, parts, _op(opts))

    def _reduce_scatter_uneven(self, output: Tensor, parts: _Tensors, opts: Any) -> Work | None:
        """One reduce for each rank. They end in order, so the last stands for all."""
        me, work = self.group.rank, None
        mine = parts[me]
        if (output.numel(), output.dtype) != (mine.numel(), mine.dtype):
            # The group refuses this, in a way that the other ranks notice.
            return self._run(opts, [output], self.group.reducescatter, output, parts, _op(opts))
        self._finish_earlier_calls()
        output.detach().copy_(mine.detach().reshape(output.shape))
        for root, part in enumerate(parts):
            tensor = output if root == me else part
            work = self._run(opts, [output], self.group.reduce, tensor, root, _op(opts))
        return work

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._run(opts, [output], self.group.reducescatter, output, tensor, _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work | None:
        parts = _by_rank(inputs, self.group.world_size)
        return self._run(opts, outputs, self.group.reducescatter, outputs, parts, _op(opts))

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work | None:
        self._single("gather", outputs, inputs)
        parts = _only(outputs)
        return self._run(opts, parts, self.group.gather, parts, _only(inputs), opts.rootRank)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._run(opts, [output], self.group.gather, output, tensor, opts.rootRank)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work | None:
        self._single("scatter", outputs, inputs)
        call = self.group.scatter
        return self._run(opts, outputs, call, _only(outputs), _only(inputs), opts.rootRank)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work | None:
        return self._run(opts, outputs, self.group.alltoall, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_sizes: list[int], in_sizes: list[int], opts: Any
    ) -> Work | None:
        arguments = output.detach(), tensor.detach(), out_sizes or None, in_sizes or None
        return self._run(opts, [output], self.group.alltoall, *arguments)

    def barrier(self, opts: Any) -> Work | None:
        return self._run(opts, [], self.group.barrier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any call that runs out of time names every rank that is missing."""
        if work := self.barrier(opts):
            work.wait()

    def _message(
        self, call: Callable[..., Call], tensors: _Tensors, peer: int | None, tag: int
    ) -> Work:
        try:
            _lists.single(tensors, "a message")
            return Work(call(_only(tensors), peer, tag), tensors, None)
        except Error as error:
            raise for_torch(error) from None

    def send(self, tensors: _Tensors, dst: int, tag: int) -> Work:
        return self._message(self.group.isend, tensors, dst, tag)

    def recv(self, tensors: _Tensors, src: int, tag: int) -> Work:
        return self._message(self.group.irecv, tensors, src, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        return self._message(self.group.irecv, tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group._group.set_timeout(max(timeout.total_seconds(), 0))
        self.timeout = timeout

    def abort(self) -> None:
        self.group.abort()
        self.group.close()

    def shutdown(self) -> None:
        # Other ranks may need a collective that this one has started and never waited for.
        try:
            self._finish_earlier_calls()
        finally:
            self.group.close()
