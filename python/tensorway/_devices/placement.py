"""What a call's caller wants of devices, which the thread that runs it may not know by itself."""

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


def stays_on_host(framework: str) -> bool:
    """True if a tensor whose spec has this framework is known to, without asking torch."""
    device = wanted.get()
    return ":" not in framework if device is None else device == "cpu" or framework == "numpy"


@contextlib.contextmanager
def placing(device: object) -> Iterator[None]:
    token = wanted.set(device)
    try:
        yield
    finally:
        wanted.reset(token)


def context() -> contextvars.Context:
    """For another thread to run a call in. It starts no device."""
    copy, torch = contextvars.copy_context(), sys.modules.get("torch")
    if hasattr(torch, "Tensor") and (kind := torch.accelerator.current_accelerator()):  # type: ignore[union-attr]
        module: Any = getattr(torch, kind.type, None)
        if hasattr(module, "is_initialized") and module.is_initialized():
            streams = [module.current_stream(index) for index in range(module.device_count())]
            copy.run(caller.set, Caller(kind.type, module.current_device(), streams))
    return copy
