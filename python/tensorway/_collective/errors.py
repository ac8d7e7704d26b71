"""Errors that are also what the users of Gloo catch."""

import functools
from typing import Any

from tensorway._errors import Error


def as_runtime_error(error: Error, base: type[RuntimeError] = RuntimeError) -> Error:
    """`error` as also a `base`, so that ``except RuntimeError`` works as it does with Gloo."""
    both = _derive(type(error), base)(*error.args)  # type: ignore[arg-type]
    both.__dict__.update(error.__dict__)
    return both


@functools.cache
def _derive(ours: type[Error], base: type[RuntimeError]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        # Whoever unpickles it need not have the library that `base` comes from.
        return as_runtime_error, (ours(*error.args),), error.__dict__

    if issubclass(ours, base):
        return ours
    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, base), members)
