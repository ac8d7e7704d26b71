"""The ways of turning Tensorway on. Each test is a job of its own on the shared cluster."""

import importlib
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorway as tw
from support import TESTS
from support.processes import eventually, kept

PATH = {"PYTHONPATH": str(TESTS)}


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_setup_serves_those_who_start_ray_first_and_a_warning_says_so(driver, spawn, cluster):
    def start(**hook):
        import ray

        import tensorway.ray

        ray.init(cluster, runtime_env={"env_vars": PATH, **hook})
        tensorway.ray.enable()

    hook = {"worker_process_setup_hook": "tensorway.ray.setup"}
    assert driver(warnings_of, lambda: start(**hook)) == []
    assert driver(survey)[1] == "TENSORWAY"
    other = spawn()
    (warning,) = other(warnings_of, lambda: start(worker_process_setup_hook="gc.enable"))
    assert "tensorway.ray.setup" in warning

    def read_in_a_plain_task():
        import ray
        import torch

        ref = ray.put(torch.ones(2), _tensor_transport="tensorway")
        with pytest.raises(ray.exceptions.RayError, match=r"enable\(\) before ray.init"):
            ray.get(ray.remote(num_cpus=0)(lambda _: None).remote(ref), timeout=30)

    other(read_in_a_plain_task)


@pytest.mark.slow
def test_enable_keeps_a_job_config_for_one_job_after_another(driver, cluster):
    def start(timeout):
        import ray
        import torch

        import tensorway.ray

        runtime_env = {
            "env_vars": PATH | {"DATASET": "train"},
            "worker_process_setup_hook": "integrations.ray.test_startup.hook_that_calls_setup",
        }
        config = kept.setdefault("config", ray.job_config.JobConfig(runtime_env=runtime_env))
        config.set_metadata("owner", "me")
        before = dict(os.environ)
        tensorway.ray.enable()
        assert os.environ == before
        assert tw.stats().refs == []
        tw.configure(timeout=timeout)
        ray.init(cluster, job_config=config, namespace="mine")
        assert config.runtime_env == runtime_env
        kept["ref"] = ray.put(torch.full((2,), timeout), _tensor_transport="tensorway")
        assert ray.get(kept["ref"]).tolist() == [timeout] * 2

        def look():
            context = ray.get_runtime_context()
            owner = context.worker.core_worker.get_job_config().metadata["owner"]
            names = "DATASET", "TENSORWAY_TIMEOUT", "USERS_HOOK_RAN"
            return context.namespace, owner, *map(os.getenv, names)

        try:
            return ray.get(ray.remote(num_cpus=0)(look).remote(), timeout=120)
        finally:
            ray.shutdown()

    for timeout in 70, 80:
        assert driver(start, timeout) == ("mine", "me", "train", str(timeout), "once")
    child = f"import ray; ray.init({cluster!r}); print(ray.get_runtime_context().runtime_env)"
    assert driver(subprocess.check_output, [sys.executable, "-c", child], text=True) == "{}\n"


def hook_that_calls_setup():
    import tensorway.ray

    tensorway.ray.setup()
    os.environ["USERS_HOOK_RAN"] = "twice" if "USERS_HOOK_RAN" in os.environ else "once"


JOB = """
import json, os, sys
import ray, torch
import tensorway as tw, tensorway.ray

name = sys.argv[1]
tw.configure(threads=3)
tensorway.ray.enable()
ray.init()

@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
class Trainer:
    @ray.method(tensor_transport="tensorway")
    def weights(self):
        return torch.ones(2), os.getpid(), [tw.stats().threads, os.getenv(name)]

trainer = Trainer.remote()
pid = first = ray.get(trainer.weights.remote())[1]
ray.kill(trainer, no_restart=False)
while pid == first:
    weights, pid, found = ray.get(trainer.weights.remote())
print("found", json.dumps([weights.tolist(), *found]))
"""


def found_in(output):
    return [json.loads(line[6:]) for line in output.splitlines() if line.startswith("found ")]


@pytest.mark.slow
def test_a_restarted_actor_has_the_transport_and_the_settings_under_uv_run(cluster, tmp_path):
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if uv is None:
        pytest.skip("needs uv")
    (tmp_path / "job.py").write_text(JOB)
    command = [uv, "run", "--offline", "--no-project", "--no-cache", "--python", sys.executable]
    ended = subprocess.run(
        [*command, "job.py", "UV_RUN_RECURSION_DEPTH"],
        cwd=tmp_path,
        env=os.environ | {"RAY_ADDRESS": cluster},
        capture_output=True,
        text=True,
        timeout=240,
    )
    # The variable shows that Ray still starts the workers through uv.
    assert found_in(ended.stdout) == [[[1, 1], 3, "1"]], ended.stderr


@pytest.mark.slow
def test_a_restarted_actor_has_them_in_a_submitted_job_beside_the_jobs_hook(
    sealed, spawn, tmp_path
):
    def submit():
        from ray.cluster_utils import Cluster
        from ray.job_submission import JobSubmissionClient

        # The shared cluster's agent has the default port.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            options = {"dashboard_agent_listen_port": probe.getsockname()[1], "dashboard_port": 0}
        own = Cluster()
        own.add_node(num_cpus=1, include_dashboard=True, object_store_memory=10**8, **options)
        try:
            client = JobSubmissionClient(f"http://{own.webui_url}")
            job = client.submit_job(
                entrypoint=f"{sys.executable} {tmp_path}/job.py USERS_HOOK_RAN",
                runtime_env={
                    "worker_process_setup_hook": "hook.run",
                    "env_vars": {"PYTHONPATH": str(tmp_path)},
                },
            )
            while not client.get_job_status(job).is_terminal():
                time.sleep(0.5)  # The client can only poll, and each poll costs the dashboard CPU.
            return client.get_job_logs(job)
        finally:
            own.shutdown()

    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "hook.py").write_text("import os\ndef run(): os.environ['USERS_HOOK_RAN'] = 'yes'")
    logs = spawn()(submit)
    assert found_in(logs) == [[[1, 1], 3, "yes"]], logs


@pytest.mark.slow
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
