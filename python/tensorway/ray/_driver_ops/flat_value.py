"""A value as its dense tensors, and new values like it in the warm pool or on devices."""

import ctypes
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorway._compat import tensordict
from tensorway._devices import placement
from tensorway._errors import UnsendableError
from tensorway._plan.unpack import unpack
from tensorway._runtime import process
from tensorway._values.dense import Spec, framework, packed_strides
from tensorway._values.pack import pack
from tensorway._values.places import Place, children, find_tensors, format_path

Shape: TypeAlias = tuple[int, ...]


@dataclass
class FlatValue:
    """A value whose tensors each fill one of `blocks`: host memory, or a torch tensor itself."""

    specs: list[Spec]
    skeleton: Any
    blocks: list[Any]

    @classmethod
    def allocate(cls, specs: list[Spec], skeleton: Any, devices: Sequence[object]) -> "FlatValue":
        """Each torch tensor lands as `tw.get` would have it with that ``device=``."""
        landed = list(map(_on_device, specs, devices))
        sizes = [_nbytes(spec) if t is None else 0 for spec, t in zip(specs, landed, strict=True)]
        pairs = zip(landed, process.node().allocate(sizes), strict=True)
        return cls(specs, skeleton, [block if t is None else t for t, block in pairs])

    def tensors(self) -> list[Any]:
        return [
            block if _is_tensor(block) else framework(kind).build((kind, *spec[1:]), block)
            for spec, block in zip(self.specs, self.blocks, strict=True)
            for kind in [library(spec)]
        ]

    def raw(self) -> list[Any]:
        """The bytes of each tensor, in the order in which they lie."""
        return [
            _bytes_of(block) if _is_tensor(block) else np.frombuffer(block, np.uint8)
            for block in self.blocks
        ]

    def moved(self, device: object) -> "FlatValue":
        """A copy, with its torch tensors on `device`."""
        copy = FlatValue.allocate(self.specs, self.skeleton, [device] * len(self.specs))
        for spec, to, source in zip(self.specs, copy.tensors(), self.tensors(), strict=True):
            framework(library(spec)).copy(to, source)
        return copy

    def value(self) -> Any:
        tensors = self.tensors()
        if self.skeleton is None:
            return tensors[0]
        meta = pickle.dumps((self.specs, self.skeleton, None))
        return unpack(meta, self.blocks, dict(enumerate(tensors)))


class Input:
    """One rank's value, which is only ever read."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._meta, self._memory, self._keep = pack(value, lend=False)
        self.specs: list[Spec]
        self.specs, self.skeleton, self._places, *_ = pickle.loads(self._meta)
        self._on_devices = {
            buffer: _find_on_device(self.specs[buffer], self._memory[buffer][0])
            for buffer, spec in enumerate(self.specs)
            if ":" in spec[0]
        }

    def allocate(self, specs: list[Spec]) -> FlatValue:
        """Room for a value like this one, each tensor on the device of its counterpart here."""
        specs = specs.copy()
        devices: list[object] = [None] * len(specs)
        for buffer, tensor in self._on_devices.items():
            devices[buffer] = tensor.device
            # A device is staged to in row-major order, which other strides would make slow.
            specs[buffer] = framework("torch").respec(specs[buffer], specs[buffer][2], None)
        return FlatValue.allocate(specs, self.skeleton, devices)

    def copy(self) -> FlatValue:
        node, elsewhere = process.node(), self._on_devices
        memory = [(0, 0) if at in elsewhere else each for at, each in enumerate(self._memory)]
        owner = node.put(self._meta, memory, self._keep, guards=([], []), label="a collective")
        ticket = owner.ticket
        blocks: list[Any]
        try:
            ((_, blocks),) = node.get([ticket], None, None, None)
        finally:
            node.release([ticket], None)
            process.collect_mail(node)
        for buffer, tensor in elsewhere.items():
            blocks[buffer] = _on_device(self.specs[buffer], tensor.device)
            framework("torch").copy(blocks[buffer], tensor)
        return FlatValue(self.specs, self.skeleton, blocks)

    def can_view(self) -> bool:
        """Whether `view` needs no copy."""
        starts = [
            self._on_devices[buffer].data_ptr() if buffer in self._on_devices else memory[0]
            for buffer, memory in enumerate(self._memory)
            if memory[1]
        ]
        # A group would take two shapes over the same bytes for one tensor.
        return len(set(starts)) == len(starts) and all(len(memory) == 2 for memory in self._memory)

    def view(self) -> FlatValue:
        """To be read while this object lives."""
        if not self.can_view():
            return self.copy()
        blocks = [
            self._on_devices[buffer] if buffer in self._on_devices else _find_on_host(*memory[:2])
            for buffer, memory in enumerate(self._memory)
        ]
        return FlatValue(self.specs, self.skeleton, blocks)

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
        if passed := [place for place in find_tensors(self.value) if place not in places]:
            name = format_path("value", passed[0])
            raise UnsendableError(f"{work} takes plain arrays of numbers, and {name} is not one")
        return sorted((format_path("value", place), buffer) for place, buffer in places.items())

    def reshaped(self, work: str, change: Callable[[Shape], Shape]) -> list[Spec]:
        """The specs of a value like this one, in row-major order and with other shapes."""
        if "tensordict" in sys.modules and _has_tensordict(self.value):
            raise UnsendableError(
                f"{work} would leave a TensorDict with the wrong batch size; pass its to_dict()"
            )
        specs: list[Spec] = []
        for spec in self.specs:
            shape, unit = change(spec[2]), _itemsize(spec) if spec[0] == "numpy" else 1
            strides = packed_strides(shape, range(len(shape), 0, -1), unit)
            specs.append((spec[0], spec[1], shape, strides))
        return specs


def library(spec: Spec) -> str:
    """``numpy`` or ``torch``, on whatever device."""
    return spec[0].partition(":")[0]


def _is_tensor(block: object) -> bool:
    return isinstance(block, getattr(sys.modules.get("torch"), "Tensor", ()))


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)


def _on_device(spec: Spec, device: object) -> Any:
    """A new tensor, unless it belongs on the host."""
    if device is None and ":" not in spec[0]:
        return None
    with placement.use_device(device):
        return framework(library(spec)).on_device(spec)


def _find_on_host(address: Any, nbytes: int) -> object:
    return (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()


def _find_on_device(spec: Spec, buffer: Any) -> Any:
    """The tensor that `pack` has described, which has no gaps."""
    import torch

    if 0 in spec[2]:
        return _on_device(spec, None)
    (storage, _), address = buffer.origin()
    blank = torch.empty(0, dtype=getattr(torch, spec[1]), device=storage.device)
    return blank.set_(storage, (address - storage.data_ptr()) // blank.itemsize, *spec[2:])


def _nbytes(spec: Spec) -> int:
    return math.prod(spec[2]) * _itemsize(spec)


def _itemsize(spec: Spec) -> int:
    if spec[0] == "numpy":
        return int(np.dtype(spec[1]).itemsize)
    import torch

    return int(getattr(torch, spec[1]).itemsize)


def _has_tensordict(value: Any) -> bool:
    waiting, seen = [value], set()
    while waiting:
        if id(part := waiting.pop()) not in seen:
            if tensordict.ENTRIES in getattr(part, "__dict__", ()):
                return True
            seen.add(id(part))
            waiting += (child for _, child in children(part))
    return False
