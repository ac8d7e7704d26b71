"""Stands for torch's `ProcessGroupNCCL`, on the toy device.

Gloo does the work, so arguments go through the same binding as NCCL's do, and the store is used
from C++. Like NCCL it takes only contiguous tensors of some types on its own device, works late and
in the order of the stream, and waits for a lost peer until it is aborted. As in torch 2.16, the
constructor binds a device, which by default follows from the rank, and connects at once unless the
options say otherwise. An average divides floats before it adds them, and integers after.
"""

import contextlib
import os
import threading
import types

import torch
import torch.distributed as dist

from support.doubles import device as toy

REAL = dist.ProcessGroupNCCL
TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
TYPES |= {torch.int8, torch.uint8, torch.int32, torch.int64}

calls = []
"""The name of each call, and the bytes of its first tensor."""
trouble = None
"""``"refuse"`` to fail to connect, ``"hang"`` to start calls and never end them, or ``"stall"``
to wait for an abort while connecting."""


class Backend:
    Options = REAL.Options

    def __init__(self, store, rank, size, options, device_id=None):
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2", "torch would end the process"
        self._arguments, self._aborted = (store, rank, size), threading.Event()
        self._device = device_id or torch.device("toy", rank % toy.device_count())
        self._gloo = None
        toy.selected.add(self._device.index)
        if not options.lazy_init:
            self._connect()

    @property
    def bound_device_id(self):
        return self._device

    @bound_device_id.setter
    def bound_device_id(self, device):
        if device != self._device:
            raise RuntimeError(f"the backend is bound to {self._device}, not {device}")

    def eager_connect_single_device(self, device):
        self.bound_device_id = device

    def _connect(self):
        if trouble == "stall":
            calls.append(("stall", 0))
            self._aborted.wait()
        if trouble in ("refuse", "stall"):
            raise dist.DistBackendError("unhandled system error")
        self._gloo = dist.ProcessGroupGloo(*self._arguments)

    def __getattr__(self, name):
        getattr(REAL, name)
        return lambda *args: self._start(name, args)

    def _start(self, name, args):
        if self._gloo is None:
            self._connect()
        seen = []

        def on_host(arg):
            if isinstance(arg, torch.Tensor):
                assert arg.device == self.bound_device_id, arg.device
                assert arg.is_contiguous() and arg.dtype in TYPES
                seen.append(arg.nbytes)
                return toy._real(arg)
            return list(map(on_host, arg)) if isinstance(arg, list) else arg

        args = list(map(on_host, args))
        calls.append((name, seen[0]))

        def run():
            # Gloo leaves partial sums in a reduce's inputs, and minds an input within its output.
            if name == "reduce" and args[1].rootRank != self._gloo.rank():
                args[0] = [args[0][0].clone()]
            elif name in ("_allgather_base", "_reduce_scatter_base"):
                args[1] = args[1].clone()
            is_average = getattr(args[-1], "reduceOp", None) == dist.ReduceOp.AVG
            if is_average:
                args[-1].reduceOp = dist.ReduceOp.SUM
                out, given = args[:2] if name == "_reduce_scatter_base" else args[0] * 2
                if given.is_floating_point():
                    given.div_(self._gloo.size())
            if trouble != "hang":
                with contextlib.suppress(RuntimeError):
                    getattr(self._gloo, name)(*args).wait()
                    if is_average and not out.is_floating_point():
                        out.div_(self._gloo.size(), rounding_mode="trunc")
                    return
            self._aborted.wait()

        toy.current_stream().queue(run)
        return types.SimpleNamespace(wait=lambda: True)

    def get_error(self):
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def shutdown(self):
        calls.append(("shutdown", 0))

    def abort(self):
        calls.append(("abort", 0))
        self._aborted.set()


def install(uuid):
    """Has Tensorway take the toy device for a GPU with this UUID, or not if that is ``None``."""
    global trouble
    from tensorway._collective.nccl import plan

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    trouble = None
    calls.clear()
    plan.DEVICE_TYPE = "toy" if uuid else "cuda"
    dist.ProcessGroupNCCL = Backend
    toy.get_device_properties = lambda device: types.SimpleNamespace(uuid=uuid)
