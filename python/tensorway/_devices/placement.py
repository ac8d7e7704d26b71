"""Carries a call's ``device=`` and its caller's current streams to the thread that runs it."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Caller(NamedTuple):
    """The torch settings of the thread that has handed a call to another."""

    kind: str
    index: int  # type: ignore[assignment]
    streams: list[Any]
    """The current one of each device."""


wanted: contextvars.ContextVar[object] = contextvars.ContextVar("device", default=None)
"""The ``device=`` of the call that is under way."""

caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)

keeps_index: contextvars.ContextVar[bool] = contextvars.ContextVar("keeps_index", default=False)
"""Whether the tensors that are being packed are to land on devices with their own indices."""


def stays_on_host(framework: str) -> bool:
    """Whether a tensor of this framework is sure to land on the host. It imports no torch."""
    device = wanted.get()
    return ":" not in framework if device is None else device == "cpu" or framework == "numpy"


@contextlib.contextmanager
def use_device(device: object) -> Iterator[None]:
    token = wanted.set(device)
    try:
        yield
    finally:
        wanted.reset(token)


def context() -> contextvars.Context:
    """A context in which another thread can run this call. It initializes no device."""
    copy, torch = contextvars.copy_context(), sys.modules.get("torch")
    if hasattr(torch, "Tensor") and (kind := torch.accelerator.current_accelerator()):  # type: ignore[union-attr]
        module: Any = getattr(torch, kind.type, None)
        if hasattr(module, "is_initialized") and module.is_initialized():
            streams = [module.current_stream(index) for index in range(module.device_count())]
            copy.run(caller.set, Caller(kind.type, module.current_device(), streams))
    return copy
