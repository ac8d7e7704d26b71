"""The one Ray cluster that tests share, and actors that run whatever they are sent.

The fixtures `cluster`, `actors` and `far_actor` in conftest.py hand these out.
"""

import contextlib
import os
import signal
import subprocess
import sys

import ray

import tensorway as tw
import tensorway.ray
from support import TESTS
from support.processes import eventually, on_host

TIMEOUT = 120
"""For `ray.get`. Only a hang reaches it."""

POOL_LIMIT = 3 << 30
"""A setting that the driver has, and so every worker."""


def get(refs):
    return ray.get(refs, timeout=TIMEOUT)


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Worker:
    """Each method calls `function(*args)`. They differ in how the result travels."""

    def call(self, function, *args):
        return function(*args)

    @ray.method(tensor_transport="tensorway_lend")
    def lend(self, function, *args):
        return function(*args)

    @ray.method(tensor_transport="tensorway")
    def copy(self, function, *args):
        return function(*args)


def run(actor, function, *args):
    """`function(*args)` on a `Worker`, with RDT refs among `args` resolved."""
    return get(actor.call.remote(function, *args))


def start_worker(host=1, **options):
    return Worker.options(resources={f"host{host}": 0.001}, **options).remote()


def start_fresh_worker(**options):
    """In a new process. Ray may otherwise give an actor one that has run other tests' tasks."""
    return start_worker(runtime_env={"env_vars": {"FRESH_WORKER": os.urandom(8).hex()}}, **options)


def users_hook():
    os.environ["USERS_HOOK_RAN"] = "yes"


@contextlib.contextmanager
def head(has_hosts):
    """Makes this process the driver of a new cluster, whose address it yields."""
    before = dict(os.environ)
    tw.configure(pool_limit=POOL_LIMIT)
    tensorway.ray.enable()
    context = ray.init(
        address="local",
        num_cpus=2,  # TransferQueue's controller takes one.
        resources={"host1": 1},
        object_store_memory=256 << 20,
        include_dashboard=False,
        runtime_env={
            "env_vars": {"PYTHONPATH": str(TESTS)},
            "worker_process_setup_hook": "support.cluster.users_hook",
        },
        _node_ip_address="198.18.0.1" if has_hosts else None,
    )
    # Processes that tests start must not inherit this one's set-up.
    for name in os.environ.keys() - before:
        del os.environ[name]
    try:
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()


@contextlib.contextmanager
def node(address, host):
    """Adds a node on a test host."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0"]
    options = [
        f"--address={address}",
        f"--node-ip-address=198.18.0.{host}",
        f'--resources={{"host{host}": 1}}',
        f"--object-store-memory={256 << 20}",
    ]
    command = [*on_host(host), *command, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as child:
        try:
            eventually(lambda: f"host{host}" in ray.cluster_resources(), TIMEOUT)
            yield
        finally:
            os.killpg(child.pid, signal.SIGKILL)  # An orderly stop takes half a minute.
