"""Dense tensors of either framework: how they are described, and in what order they travel."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

if TYPE_CHECKING:
    from tensorway._native import Block, Resident, TensorType
    from tensorway._values.expansion import Base, Expansion

Address: TypeAlias = "int | Resident"
Strided: TypeAlias = tuple[Address, int, list[tuple[int, int]]]
Memory: TypeAlias = tuple[Address, int] | Strided
"""Where bytes lie: (address, nbytes) or (address, itemsize, [(count, stride in bytes), ...])."""

Spec: TypeAlias = tuple[str, Any, tuple[int, ...], tuple[int, ...]]
"""What a buffer holds: framework, dtype, shape, and its packed strides in the framework's unit.

The framework is ``numpy``, ``torch``, or ``torch:`` and a device, mostly without its index.
"""


class Description(NamedTuple):
    """What follows from a dtype, a shape and strides. Most tensors share theirs with others."""

    spec: Spec
    view: Hashable
    """Two tensors at one address are tied if this is equal."""
    extent: tuple[Any, ...]
    """All of its `Memory` but the address."""
    itemsize: int
    reach: int
    """For a torch tensor, the bytes from the first element to the end of the last."""
    base: "Base | None"
    """Set if it is expanded."""

    def memory(self, address: int) -> Memory:
        return cast(Memory, (address, *self.extent))


PLAIN_TYPES: "dict[type, TensorType]" = {}
"""The types whose plain tensors Rust reads by itself. Each framework's module adds its own."""


class Framework(Protocol):
    """What `arrays` and `tensors` each provide."""

    def build(self, spec: Spec, block: "Block") -> Any:
        """The tensor that lies in `block`, or a copy of it on the device where it is to land."""

    def builder(self, spec: Spec) -> Callable[["Block"], Any]:
        """Like `build`, for many tensors of one spec. A plain one then runs no Python."""

    def on_device(self, spec: Spec) -> Any:
        """A new tensor to land in, if that is to be on a device. Otherwise ``None``."""

    def alias(self, tensor: Any) -> Any:
        """Another object for the same memory."""

    def is_expanded(self, tensor: Any) -> bool:
        """Whether it can travel as a smaller base."""

    def expand(self, base: Any, expansion: "Expansion") -> Any:
        """The view of `base` that it has travelled for."""

    def target(self, out: Any, spec: Spec) -> Memory:
        """The memory of `out`, in travelling order. Raises `ValueError` if it does not fit."""

    def window(self, out: Any, spec: Spec) -> Strided:
        """Like `target`, with the dimensions in their own order."""

    def in_elements(self, spec: Spec) -> tuple[int, Sequence[int]]:
        """The size of an element, and the strides in elements."""

    def placeholder(self, spec: Spec) -> Any:
        """A tensor of this dtype and shape that takes no memory, to use as a placeholder."""

    def respec(self, spec: Spec, shape: tuple[int, ...], cast: str | None) -> Spec:
        """The spec of a contiguous tensor of `shape`. Raises `ValueError` if it has no `cast`."""

    def cast(self, spec: Spec, to: str) -> Spec:
        """The spec of the same layout in another dtype. Raises `ValueError` if there is none."""

    def dtype(self, spec: Spec) -> Any:
        """The framework's own object."""

    def operand(self, tensor: Any, writable: bool) -> tuple[Memory, str, object]:
        """For a collective: the memory in row-major order, the dtype's name, and its owner."""

    def copy(self, to: Any, source: Any) -> None:
        """Copies between two targets."""


@functools.cache
def framework(name: str) -> Framework:
    """Imports torch only once a tensor has been met."""
    if name != "numpy":
        from tensorway._values import tensors

        return tensors
    from tensorway._values import arrays

    return arrays


def tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (np.ndarray, torch.Tensor) if hasattr(torch, "Tensor") else (np.ndarray,)  # type: ignore[union-attr]


def leaf(buffer: int, requires_grad: bool = False) -> Any:
    """Stands for a dense tensor in a pickle. `unpack` puts its own function in this one's place."""
    raise NotImplementedError("this pickle can be loaded only by tensorway.get")


def in_order(
    address: Address, itemsize: int, shape: Sequence[int], strides: Sequence[int], by: Sequence[int]
) -> Strided:
    """Memory with `strides` in bytes, walked with the dimensions sorted by the strides `by`."""
    return address, itemsize, [(shape[dim], strides[dim]) for dim in _outermost_first(by)]


def packed_strides(shape: Sequence[int], strides: Sequence[int], unit: int) -> tuple[int, ...]:
    """Strides without gaps that keep the order of `strides`, so a transpose stays one."""
    repeats = any(stride == 0 and count > 1 for count, stride in zip(shape, strides, strict=True))
    packed = [0] * len(shape)
    for dim in reversed(range(len(shape)) if repeats else _outermost_first(strides)):
        packed[dim] = unit
        unit *= max(shape[dim], 1)
    return tuple(packed)


@functools.lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...], unit: int) -> tuple[int, ...]:
    return packed_strides(shape, range(len(shape), 0, -1), unit)


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))


def check_fit(shape: tuple[int, ...], dtype: object, spec: Spec, wanted: object) -> None:
    if shape != spec[2] or dtype != wanted:
        raise ValueError(f"is {dtype} {list(shape)}, but the value has {wanted} {list(spec[2])}")
