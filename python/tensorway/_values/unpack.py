"""Puts a value together again around the memory that its tensors have landed in."""

import io
import pickle
from typing import TYPE_CHECKING, Any

from tensorway._values import dense
from tensorway._values.dense import Spec, framework

if TYPE_CHECKING:
    from tensorway._native import Block


class _Leaves:
    """Makes the tensor for each call to `dense.leaf` in a pickle."""

    def __init__(self, specs: list[Spec], blocks: "list[Block]", landed: dict[int, Any]) -> None:
        self._specs, self._blocks, self._landed = specs, blocks, landed
        self._built: dict[int, Any] = {}

    def make(self, buffer: int, requires_grad: bool = False) -> Any:
        if buffer in self._landed:
            return self._landed[buffer]
        spec = self._specs[buffer]
        if buffer in self._built:
            tensor = framework(spec[0]).alias(self._built[buffer])
        else:
            tensor = self._built[buffer] = framework(spec[0]).build(spec, self._blocks[buffer])
        return tensor.requires_grad_() if requires_grad else tensor


class _Unpickler(pickle.Unpickler):
    leaves: _Leaves

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.leaves.make if found is dense.leaf else found


def unpack(meta: bytes, blocks: "list[Block]", landed: dict[int, Any] | None = None) -> Any:
    """`landed` has the caller's own tensor for each buffer that went into one."""
    specs, skeleton, _ = pickle.loads(meta)
    if skeleton is None:
        return landed[0] if landed else framework(specs[0][0]).build(specs[0], blocks[0])
    leaves = _Leaves(specs, blocks, landed or {})
    if isinstance(skeleton, list):
        if landed or len(skeleton) > len(specs):
            return list(map(leaves.make, skeleton))
        return list(map(framework("torch").build, specs, blocks))
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.leaves = leaves
    return unpickler.load()
