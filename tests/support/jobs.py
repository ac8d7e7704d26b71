"""Ray jobs whose ordinary objects travel by Tensorway, each with a process of its own as driver."""

import functools
import inspect
import os
import sys

import numpy as np
import ray

import tensorway as tw
from support import TESTS
from support.processes import eventually, kept

TIMEOUT = 120
MIB = 1 << 20
SIZE = 4 * MIB
"""The least that goes to a unit."""


def get(refs):
    return ray.get(refs, timeout=TIMEOUT)


def start(capacity=None, **options):
    import tensorway.ray

    tensorway.ray.enable(objects=True, capacity=capacity)
    context = ray.init(runtime_env={"env_vars": {"PYTHONPATH": str(TESTS)}}, **options)
    return context.address_info["gcs_address"]


def in_job(body):
    """Makes a test of a function that is to run in the driver of the fixture `job`."""

    @functools.wraps(body)
    def test(job, **arguments):
        job(body, **arguments)

    first = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([first, *inspect.signature(body).parameters.values()])
    return test


def sample(seed, nbytes=SIZE):
    return np.random.default_rng(seed).integers(0, 1 << 62, nbytes // 8)


def is_sample(array, seed, nbytes=SIZE):
    return type(array) is np.ndarray and np.array_equal(array, sample(seed, nbytes))


class Plain:
    def __init__(self, *args):
        self.args = args

    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def arguments(self):
        return self.args


class Async(Plain):
    async def wait(self, function, *args):
        return await function(*args)


def actor(*args, kind=Plain, host=1, **options):
    options = {"num_cpus": 0, "resources": {f"host{host}": 0.001}} | options
    return ray.remote(**options)(kind).remote(*args)


def shared(name, **options):
    """An actor that the tests of one job share."""
    if name not in kept:
        kept[name] = actor(**options)
    return kept[name]


def run(actor, function, *args):
    return get(actor.call.remote(function, *args))


def here():
    return ray.get_runtime_context().get_node_id()


def in_unit(function, node=None):
    """``None`` if the node has no unit."""
    from tensorway.ray._objects.unit import NAMESPACE, name_of

    try:
        unit = ray.get_actor(name_of(node or here()), NAMESPACE)
        return get(unit.__ray_call__.remote(lambda _: function()))
    except (ValueError, ray.exceptions.ActorDiedError):
        return None


def held(node=None):
    """The sizes of the values in a node's unit."""
    return in_unit(lambda: sorted(ref.nbytes for ref in tw.stats().refs), node) or []


def await_nothing_held(node=None):
    eventually(lambda: not held(node))


def latest():
    """The path of this process's latest transfer, and its label."""
    return tw.stats().transfers[-1].path, tw.stats().transfers[-1].label


def sent(host):
    """The bytes that a test host has sent."""
    count = "cat /sys/class/net/eth0/statistics/tx_bytes /sys/class/net/ib0/statistics/tx_bytes"
    return sum(map(int, os.popen(f"ip netns exec h{host} {count}").read().split()))


def tensorway_run(*arguments):
    return [sys.executable, "-m", "tensorway", "run", *map(str, arguments)]
