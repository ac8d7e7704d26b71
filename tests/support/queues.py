"""What the tests of the TransferQueue backend share."""

import contextlib
import importlib

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict


@contextlib.contextmanager
def running(sampler="SequentialSampler", **options):
    """Yields the config. The import comes after `ray.init`, or every test's processes would
    inherit the set-up that it makes."""
    importlib.import_module("tensorway.transfer_queue")
    config = {
        "controller": {"polling_mode": True, "sampler": sampler},
        "backend": {"storage_backend": "Tensorway", "Tensorway": options},
    }
    try:
        yield tq.init(OmegaConf.create(config, flags={"allow_objects": True}))
    finally:
        tq.close()


def store_of(config):
    return config.backend.Tensorway.handle.store


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def every_kind():
    """Three samples with each kind of field. A recorded checkpoint holds them: never change one."""

    def count(*shape, dtype=torch.float32):
        return torch.arange(np.prod(shape, dtype=int)).reshape(shape).to(dtype)

    fields = {
        "dense": count(3, 4, 2, dtype=torch.bfloat16),
        "transposed": count(5, 3, dtype=torch.int64).t(),
        "scalar": count(3),
        "flag": count(3, dtype=torch.bool),
        "complex": count(3, 2, dtype=torch.complex128),
        "jagged": jagged(count(n, 2) for n in (3, 0, 5)),
        "inner jagged": jagged(count(2, n) for n in (1, 4, 2)),
        "strided": torch.nested.nested_tensor([count(n, n + 1) for n in (1, 2, 3)]),
        "text": NonTensorStack("a", "", "ü" * 300),
        "array of text": np.array(["x", "y", "z"], object),
        "array of bytes": np.array([b"x", b"yy", b"z"]),
        "arrays": NonTensorStack(*(np.arange(n, dtype=np.int16) for n in (1, 2, 3))),
        "stacked tensors": NonTensorStack(count(1), count(3), count(2)),
        "some tensors": NonTensorStack(count(2), None, count(1)),
        "dicts": NonTensorStack(
            *({"pixels": count(n, 3), "more": [np.ones(n), {"id": n}]} for n in (1, 2, 3))
        ),
    }
    return TensorDict(fields, 3)


def in_full(value):
    """Nested builtins that are equal only if types, layouts, dtypes, shapes and elements are."""
    if isinstance(value, NonTensorStack):
        return "stack", in_full(value.tolist())
    if isinstance(value, TensorDict):
        return "TensorDict", value.batch_size, in_full(dict(value.items()))
    if isinstance(value, torch.Tensor) and value.is_nested:
        return value.layout, in_full(list(value.unbind()))
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: in_full(item) for key, item in value.items()}
    return list(map(in_full, value)) if isinstance(value, list) else (type(value), value)
