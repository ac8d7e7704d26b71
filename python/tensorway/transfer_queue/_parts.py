"""One file of a checkpoint: some keys' values for one field, in safetensors form.

A value that is a tensor is stored under its key. The others are pickled together, and the tensors
within them stored beside that pickle. Nothing of how a store describes values gets into the file.
"""

import io
import pickle
from collections.abc import Hashable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from ray.cloudpickle import CloudPickler  # type: ignore[attr-defined,unused-ignore]

# A key is a number, so these names are no key's.
_PICKLE = "pickle"
_INNER = "inner."

_SHARED_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
_NUMPY_TYPES = frozenset(map(np.dtype, _SHARED_TYPES))
_TORCH_TYPES = frozenset(
    getattr(torch, name) for name in (*_SHARED_TYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2")
)
"""What every release of safetensors that is supported can hold. Other types stay in the pickle."""


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dtype in _TORCH_TYPES
        and value.layout is torch.strided
        and not (value.is_nested or value.requires_grad or value.__dict__)
    )


class _Pickler(CloudPickler):  # type: ignore[misc,unused-ignore]
    tensors: dict[str, torch.Tensor]
    names: dict[Hashable, tuple[str, object]]
    """Each view's name, and the view, so that its address is not used again."""

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        if type(value) is np.ndarray and value.dtype in _NUMPY_TYPES:
            kind, view = "numpy", (value.ctypes.data, value.dtype.str, value.shape, value.strides)
        elif _is_plain(value):
            kind, view = "torch", (value.data_ptr(), str(value.dtype), value.shape, value.stride())
        else:
            return None
        if view not in self.names:
            self.names[view] = f"{_INNER}{len(self.names)}", value
            own = torch.from_numpy(value.copy()) if kind == "numpy" else value.clone()
            self.tensors[self.names[view][0]] = own.contiguous()
        return kind, self.names[view][0]


class _Unpickler(pickle.Unpickler):
    tensors: dict[str, torch.Tensor]

    def persistent_load(self, reference: tuple[str, str]) -> Any:
        kind, name = reference
        return self.tensors[name].numpy() if kind == "numpy" else self.tensors[name]


def dumps(values: dict[str, Any]) -> bytes:
    """The tensors among `values` are contiguous and share no memory, as a get leaves them."""
    tensors = {key: value for key, value in values.items() if _is_plain(value)}
    if others := {key: value for key, value in values.items() if key not in tensors}:
        pickler: Any = _Pickler(file := io.BytesIO(), protocol=5)  # type: ignore[no-untyped-call]
        pickler.tensors, pickler.names = tensors, {}
        pickler.dump(others)
        tensors[_PICKLE] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def loads(data: bytes) -> dict[str, Any]:
    tensors = safetensors.torch.load(data)
    values: dict[str, Any] = {
        name: tensor
        for name, tensor in tensors.items()
        if name != _PICKLE and not name.startswith(_INNER)
    }
    if _PICKLE in tensors:
        unpickler = _Unpickler(io.BytesIO(tensors[_PICKLE].numpy().tobytes()))
        unpickler.tensors = tensors
        values |= unpickler.load()
    for key in values:
        if not (key.isascii() and key.isdecimal()):
            raise ValueError(f"{key!r} is not the index of a sample")
    return {key: values[key] for key in sorted(values, key=int)}
