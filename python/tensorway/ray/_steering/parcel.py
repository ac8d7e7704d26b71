"""A value as its dense tensors, and new values of the same structure in the warm pool."""

import ctypes
import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from tensorway import _process
from tensorway._errors import UnsendableError
from tensorway._values.dense import Spec, framework, packed_strides
from tensorway._values.pack import pack
from tensorway._values.places import Place, children, spell
from tensorway._values.unpack import unpack

Shape: TypeAlias = tuple[int, ...]


@dataclass
class Parcel:
    """A value whose tensors each fill one of `blocks`."""

    specs: list[Spec]
    skeleton: Any
    blocks: list[Any]

    @classmethod
    def allocate(cls, specs: list[Spec], skeleton: Any) -> "Parcel":
        sizes = [math.prod(spec[2]) * _itemsize(spec) for spec in specs]
        return cls(specs, skeleton, _process.node().allocate(sizes))

    def tensors(self) -> list[Any]:
        pairs = zip(self.specs, self.blocks, strict=True)
        return [framework(spec[0]).build(spec, block) for spec, block in pairs]

    def raw(self) -> list[Any]:
        """The bytes of each tensor, in the order in which they lie."""
        return [np.frombuffer(block, np.uint8) for block in self.blocks]

    def value(self) -> Any:
        tensors = self.tensors()
        if self.skeleton is None:
            return tensors[0]
        meta = pickle.dumps((self.specs, self.skeleton, None))
        return unpack(meta, self.blocks, dict(enumerate(tensors)))


class Input:
    """One rank's value, which is only ever read.

    With `lend`, what the owner does to its torch tensors from now on does not show.
    """

    def __init__(self, value: Any, lend: bool) -> None:
        self.value = value
        self._meta, self._memory, self._keep = pack(value, lend)
        self.specs: list[Spec]
        self.specs, self.skeleton, self._places, *_ = pickle.loads(self._meta)

    def copy(self) -> Parcel:
        node = _process.node()
        ticket = node.put(self._meta, self._memory, self._keep, True, None, None, "a collective")
        try:
            ((_, blocks),) = node.get([ticket], None, None, False, None)
        finally:
            node.release([ticket], None)
            _process.collect_mail(node)
        return Parcel(self.specs, self.skeleton, blocks)

    def can_view(self) -> bool:
        """Whether `view` needs no copy."""
        starts = [memory[0] for memory in self._memory if memory[1]]
        # A group would take two shapes over the same bytes for one tensor.
        on_host = all(isinstance(start, int) for start in starts)
        return (
            on_host
            and len(set(starts)) == len(starts)
            and all(len(memory) == 2 for memory in self._memory)
        )

    def view(self) -> Parcel:
        """To be read while this object lives. It goes by address, since asking a lent torch
        tensor for its memory would make it copy itself."""
        if not self.can_view():
            return self.copy()
        blocks = [
            (ctypes.c_char * memory[1]).from_address(cast(int, memory[0]))
            if memory[1]
            else bytearray()
            for memory in self._memory
        ]
        return Parcel(self.specs, self.skeleton, blocks)

    def names(self, work: str) -> list[tuple[str, int]]:
        """Each tensor's name and buffer, in an order that ignores the order of a dict's keys."""
        if self.skeleton is None:
            return [("value", 0)]
        places: dict[Place, int]
        if isinstance(self.skeleton, list):
            places = {(index,): buffer for index, buffer in enumerate(self.skeleton)}
        else:
            places = pickle.loads(self._places)
        if not self.specs or len(set(places.values())) < len(self.specs):
            found = "a sparse or quantized tensor, or one within another kind of object"
            raise UnsendableError(
                f"{work} takes dense tensors, alone or within dicts, lists, tuples and "
                f"dataclasses, but this {type(self.value).__name__} holds "
                f"{found if self.specs else 'no tensor'}"
            )
        return sorted((spell("value", place), buffer) for place, buffer in places.items())

    def reshaped(self, work: str, change: Callable[[Shape], Shape]) -> list[Spec]:
        """The specs of a value like this one, in row-major order and with other shapes."""
        if "tensordict" in sys.modules and _has_tensordict(self.value):
            raise UnsendableError(
                f"{work} would leave a TensorDict with the wrong batch size; pass its to_dict()"
            )
        specs: list[Spec] = []
        for spec in self.specs:
            shape, unit = change(spec[2]), 1 if spec[0] == "torch" else _itemsize(spec)
            strides = packed_strides(shape, range(len(shape), 0, -1), unit)
            specs.append((spec[0], spec[1], shape, strides))
        return specs


def _itemsize(spec: Spec) -> int:
    if spec[0] == "numpy":
        return int(np.dtype(spec[1]).itemsize)
    import torch

    return int(getattr(torch, spec[1]).itemsize)


def _has_tensordict(value: Any) -> bool:
    waiting, seen = [value], set()
    while waiting:
        if id(part := waiting.pop()) not in seen:
            if "_tensordict" in getattr(part, "__dict__", ()):
                return True
            seen.add(id(part))
            waiting += (child for _, child in children(part))
    return False
