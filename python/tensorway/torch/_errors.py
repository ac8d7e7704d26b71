"""Errors that are also what torch's users catch."""

from typing import Any

from torch.distributed import DistBackendError

from tensorway._errors import Error

_classes: dict[type[Error], type[Error]] = {}


def for_torch(error: Error) -> Error:
    """`error` as also a `DistBackendError`, so that ``except RuntimeError`` works as with Gloo."""
    ours = type(error)
    if ours not in _classes:
        _classes[ours] = _with_torch_base(ours)
    both = _classes[ours](*error.args)
    both.__dict__.update(error.__dict__)
    return both


def _with_torch_base(ours: type[Error]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        # Whoever unpickles it need not have torch.
        return ours, error.args, error.__dict__

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, DistBackendError), members)
