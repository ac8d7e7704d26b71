"""Pickles a value as Ray does, with its plain tensors and arrays left out as a list of *leaves*."""

import functools
import operator
import pickle
import sys
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from tensorway._compat.ray import objects

LARGE = 1 << 20
"""A value whose leaves come to fewer bytes is left to Ray."""

_LEAVES = pickle.PickleBuffer(bytearray())
"""A pickle takes any object for an out-of-band buffer. For this one, it is given the leaves."""

_flags = operator.attrgetter("is_cpu", "layout", "is_nested", "is_quantized")
_attributes, _nbytes = operator.attrgetter("__dict__"), operator.attrgetter("nbytes")


class Call:
    """Unpickles as ``function(*args)``, on which any `state` is then set."""

    __slots__ = ("_reduced",)

    def __init__(self, function: Any, *args: Any, state: object = None) -> None:
        self._reduced = function, args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


_ALL_LEAVES = Call(operator.getitem, (_LEAVES,), 0)


class Split(NamedTuple):
    plain_data: bytes
    """Ray's first layer, which has numbers in place of what `skeleton` holds."""
    skeleton: bytes | None
    buffers: list[Any]
    """The skeleton's out-of-band buffers."""
    leaves: list[Any]
    nbytes: int

    def buffers_with(self, leaves: object) -> list[Any]:
        return [leaves if buffer is _LEAVES else buffer for buffer in self.buffers]


class _Pickler(objects.CloudPickler):  # type: ignore[misc]
    def __init__(self, leaves: list[Any], *args: Any, **options: Any) -> None:
        self._leaves, self._torch = leaves, _torch()
        super().__init__(*args, **options)

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), self._torch
        if kind is np.ndarray:
            is_leaf = not value.dtype.hasobject
        elif torch and kind is torch.Tensor:
            is_leaf = _is_dense(value) and not value.__dict__
        elif torch and kind is torch.TypedStorage and (reduced := _reduce_storage(value)):
            return reduced
        else:
            return super().reducer_override(value)
        if not is_leaf:
            return NotImplemented
        self._leaves.append(value)
        return operator.getitem, (_ALL_LEAVES, len(self._leaves) - 1)


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "TypedStorage") else None


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _reduce_storage(storage: Any) -> tuple[Any, ...] | None:
    """A tensor of a subclass, or one that has attributes, pickles its whole storage."""
    from tensorway._compat.torch import tensors

    if (memory := tensors.untyped(storage)).nbytes() < LARGE or memory.device.type == "meta":
        return None
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
    return tensors.typed, (Call(operator.methodcaller("untyped_storage"), whole), storage.dtype)


def _flat(value: Any) -> tuple[Call, list[Any]] | None:
    """A large list or dict of distinct plain tensors, for which no Python need run on each."""
    kind = type(value)
    if kind not in (list, dict, OrderedDict) or len(value) < 16 or not (torch := _torch()):
        return None
    items = value if kind is list else value.values()
    if type(next(iter(items))) is not torch.Tensor or set(map(type, items)) != {torch.Tensor}:
        return None
    if (
        set(map(_flags, items)) != {(True, torch.strided, False, False)}
        or any(map(_attributes, items))
        or len(set(map(id, items))) < len(items)
    ):
        return None
    contents = _ALL_LEAVES if kind is list else Call(zip, list(value), _ALL_LEAVES)
    return Call(kind, contents, state=getattr(value, "__dict__", None) or None), list(items)


def split(context: Any, value: object) -> Split:
    value, leaves = _flat(value) or (value, [])
    plain_data, others = objects.pack_plain_data(value)
    if not others:
        return Split(plain_data, None, [], [], 0)
    skeleton, buffers = objects.dump(context, functools.partial(_Pickler, leaves), others)
    return Split(plain_data, skeleton, buffers, leaves, sum(map(_nbytes, leaves)))
