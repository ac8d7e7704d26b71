"""Unpickles a value, with the caller's tensors in the places of its leaves."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorway._values import dense
from tensorway._values.dense import Spec, framework

Make: TypeAlias = Callable[..., Any]
"""Gives the tensor for each call to `dense.leaf` in a pickle."""


class Leaves:
    """Makes each buffer's tensor once. Where the value names a buffer again, it gets an alias."""

    def __init__(
        self, specs: list[Spec], first: Callable[[int], Any], given: dict[int, Any]
    ) -> None:
        """`given` has the caller's own tensors, which are used as they are."""
        self._specs, self._first, self._given = specs, first, given
        self._built: list[Any] = [None] * len(specs)

    def make(self, buffer: int, requires_grad: bool = False) -> Any:
        if buffer in self._given:
            return self._given[buffer]
        if (tensor := self._built[buffer]) is not None:
            tensor = framework(self._specs[buffer][0]).alias(tensor)
        else:
            tensor = self._built[buffer] = self._first(buffer)
        return tensor.requires_grad_() if requires_grad else tensor


class _Unpickler(pickle.Unpickler):
    make: Make

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.make if found is dense.leaf else found


def assemble(skeleton: bytes | list[int] | None, make: Make) -> Any:
    if skeleton is None:
        return make(0)
    if isinstance(skeleton, list):
        return list(map(make, skeleton))
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.make = make
    return unpickler.load()
