"""The ways of turning Tensorway on. Each test is a job of its own on the shared cluster."""

import importlib
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import eventually

import tensorway as tw

PATH = {"PYTHONPATH": str(Path(__file__).parent)}


def survey():
    """What a new worker has, which no driver has told about the transport."""
    import ray

    def look():
        had_torch = "torch" in sys.modules
        from ray.experimental.rdt.util import get_tensor_transport_manager

        transport = get_tensor_transport_manager("TENSORWAY").tensor_transport_backend()
        return had_torch, transport, tw.stats().threads, os.getenv("USERS_HOOK_RAN")

    try:
        return ray.get(ray.remote(num_cpus=0)(look).remote(), timeout=120)
    finally:
        ray.shutdown()


def warnings_of(call):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("tensorway").addHandler(handler)
    call()
    return records


@pytest.fixture
def driver(spawn, cluster):
    return spawn(threads=3)


def test_enable_keeps_a_hook_that_is_a_function_and_hands_variables_on(driver, cluster):
    def start():
        import ray

        import tensorway.ray

        def hook():
            os.environ["USERS_HOOK_RAN"] = "function"

        tensorway.ray.enable()
        tensorway.ray.enable()
        ray.init(cluster, runtime_env={"worker_process_setup_hook": hook, "env_vars": PATH})

    assert driver(warnings_of, start) == []
    assert driver(survey) == (False, "TENSORWAY", 3, "function")


def test_setup_serves_those_who_start_ray_first_and_a_warning_says_so(driver, cluster):
    def start(**hook):
        import ray

        import tensorway.ray

        ray.init(cluster, runtime_env={"env_vars": PATH, **hook})
        before = dict(os.environ)
        tensorway.ray.enable()
        # So that the next start is also one with no `enable` before it.
        for name in os.environ.keys() - before:
            del os.environ[name]

    hook = {"worker_process_setup_hook": "tensorway.ray.setup"}
    assert driver(warnings_of, lambda: start(**hook)) == []
    assert driver(survey)[1] == "TENSORWAY"
    (warning,) = driver(warnings_of, start)
    assert "tensorway.ray.setup" in warning


@pytest.mark.parametrize(
    ("theirs", "ours"), [("torch", "_transport"), ("ray.util.collective", "_group")]
)
def test_a_users_import_may_overlap_rays_loading_of_the_plug_in(spawn, theirs, ours):
    """Ray loads a transport on a thread of its own, while the actor runs its first method."""

    def load_ours():
        eventually(lambda: theirs in sys.modules)
        importlib.import_module(f"tensorway.ray.{ours}")

    def overlap():
        importlib.import_module("tensorway.ray")
        loading = ThreadPoolExecutor().submit(load_ours)
        importlib.import_module(theirs)
        loading.result()
        from ray.experimental.rdt.util import get_tensor_transport_manager

        return get_tensor_transport_manager("TENSORWAY").tensor_transport_backend()

    assert spawn()(overlap) == "TENSORWAY"
