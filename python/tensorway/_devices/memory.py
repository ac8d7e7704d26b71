"""Where results go, and the memory of tensors on devices as the core knows it."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tensorway import _native
from tensorway._compat.torch.memory import data_ptr_guard
from tensorway._devices import placement, worker
from tensorway._errors import CapacityError, ConfigError
from tensorway._runtime import process

_CPU = torch.device("cpu")
# Of Ascend's formats, these keep elements where the strides say: NCHW, NHWC, ND and NCDHW.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)

_opened: dict[torch.device, _native.Device] = {}
_lock = threading.Lock()


def _forget() -> None:
    global _opened, _lock
    _opened, _lock = {}, threading.Lock()


os.register_at_fork(after_in_child=_forget)


def destination(framework: str) -> torch.device:
    """Where a tensor is to land whose spec has this framework."""
    wanted: Any = placement.wanted.get()
    name = (framework.partition(":")[2] or "cpu") if wanted is None else wanted
    try:
        device = torch.device(name)
        if device.type == "cpu":
            return _CPU
        module = torch.get_device_module(device)
        if not module.is_available():
            raise RuntimeError("this process has no such device")
    except (RuntimeError, TypeError) as error:
        if wanted is None:
            raise ConfigError(
                f"the value has a tensor on {name}, and this process has no such device; pass "
                'device="cpu" to get it there'
            ) from None
        raise ConfigError(f"device is {wanted!r}, but {error}") from None
    if device.index is None:
        caller = placement.caller.get()
        known = caller is not None and caller.kind == device.type
        return torch.device(
            device.type, caller.index if caller and known else module.current_device()
        )
    if device.index >= (count := module.device_count()):
        raise ConfigError(f"device is {name!r}, but this process sees only {count}")
    return device


def caller_stream(device: torch.device) -> Any:
    caller = placement.caller.get()
    if caller is not None and caller.kind == device.type:
        return caller.streams[device.index]
    return torch.get_device_module(device).current_stream(device)


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Has torch queue its work on the caller's stream, and turns a full device into our error."""
    elsewhere = placement.caller.get() is not None and device.type != "cpu"
    try:
        if elsewhere:
            with worker.on_stream(device, caller_stream(device)):
                yield
        else:
            yield
    except torch.OutOfMemoryError as error:
        raise CapacityError(f"{device} is out of memory: {error}") from None


def allocate(
    device: torch.device, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    with working_on(device):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that torch can copy, which it cannot do for sub-byte dtypes such as ``int4``."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def copy(to: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Queues a copy. One from or to the host has ended when this returns."""
    with working_on(source.device if to.is_cpu else to.device), torch.inference_mode():
        as_bits(to).copy_(as_bits(source))
    return to


def has_plain_format(tensor: torch.Tensor) -> bool:
    """Whether its bytes lie as its strides say."""
    if tensor.device.type != "npu":
        return True
    return sys.modules["torch_npu"].get_npu_format(tensor) in _PLAIN_NPU_FORMATS


def device_buffer(tensor: torch.Tensor, nbytes: int) -> _native.Resident | int:
    """The `nbytes` from its first element on, for use after all that the caller has queued."""
    if nbytes == 0:
        return 0
    device, storage = tensor.device, tensor.untyped_storage()
    module = torch.get_device_module(device)
    if not hasattr(module, "Stream") or not storage.data_ptr():
        raise ValueError(f"is on {device}, which has no streams or no addresses")
    opened, event = _opened.get(device) or _open(device), module.Event()
    event.record(caller_stream(device))
    handle = event.cuda_event if opened.is_driven else None
    holder = worker.KeepAlive(storage, event)
    return opened.settle(tensor.data_ptr(), nbytes, handle, data_ptr_guard(storage), holder)


def _open(device: torch.device) -> _native.Device:
    node = process.node()
    with _lock:
        if device not in _opened:
            staging = host_buffer(_native.Device.STAGING)
            is_cuda = hasattr(torch.get_device_module(device).Event, "cuda_event")
            ordinal = device.index if is_cuda and not torch.version.hip else None
            memory = staging.data_ptr(), staging.nbytes
            opened = _native.Device(node, str(device), ordinal, memory, staging)
            if not opened.is_driven:
                worker.start(opened, device)
            _opened[device] = opened
        return _opened[device]


def host_buffer(nbytes: int) -> torch.Tensor:
    """Pinned, where the device can."""
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        process.logger.info("device copies go through memory that is not pinned: %s", error)
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
