"""A pytest plug-in that points TransferQueue's own end-to-end tests at our backend."""

import pytest
import transfer_queue as tq
from omegaconf import OmegaConf

import tensorway.transfer_queue  # noqa: F401

CONFIG = {"controller": {"polling_mode": True}, "backend": {"storage_backend": "Tensorway"}}

NOT_FOR_US = {
    # They open the default backend's own files. test_queue_checkpoints.py asks the same of ours.
    "test_tensor_fields",
    "test_storage_saved_is_true",
    "test_load_raises_on_storage_unit_count_mismatch",
    # They skip on any backend but Mooncake.
    "test_gdr_gpu_tensor_roundtrip",
    "test_gdr_cpu_tensor_roundtrip",
}


def pytest_collection_modifyitems(config, items):
    for module in {item.module for item in items}:
        if hasattr(module, "BACKEND_CONFIGS"):
            module.BACKEND_CONFIGS["Tensorway"] = CONFIG
        else:
            module._TQ_CONFIG = OmegaConf.create(CONFIG)
    config.hook.pytest_deselected(items=[item for item in items if item.name in NOT_FOR_US])
    items[:] = [item for item in items if item.name not in NOT_FOR_US]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    assert type(tq.get_client().storage_manager).__module__.startswith("tensorway.")
    return (yield)
