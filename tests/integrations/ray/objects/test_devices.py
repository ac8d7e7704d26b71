"""Tensors on a device, in ordinary values."""

import gc

import pytest
import ray
import torch

from support import devices, jobs
from support.devices import assert_same, sample
from support.jobs import actor, get, run

COUNT = 2**20 + 1


def computed_late():
    first, result = torch.zeros(COUNT).to("toy:0"), sample(COUNT).to("toy:0")
    second = sample(5).to("toy:1")
    devices.delay()
    return {"first": first.copy_(result), "second": second, "host": sample(3)}


def places(value):
    for name, count in {"first": COUNT, "second": 5, "host": 3}.items():
        assert_same(value[name], sample(count))
    return [str(tensor.device) for tensor in value.values()], devices.breaches()


@pytest.mark.slow
def test_each_tensor_arrives_on_the_device_that_it_was_on(job, doubles):
    def program():
        pair = actor(), actor(kind=jobs.Async)
        get([each.call.remote(devices.install, doubles / "libcuda.so.1") for each in pair])
        ref = pair[0].call.remote(computed_late)
        ray.wait([ref], timeout=jobs.TIMEOUT)
        assert max(jobs.held()) == 4 * (COUNT + 5 + 3)
        for reader in pair:
            assert run(reader, places, ref) == (["toy:0", "toy:1", "cpu"], 0)
        # Plain Ray cannot give them to a process that has no such device, either.
        with pytest.raises(ray.exceptions.RaySystemError):
            get(ref)

    job(program)
    job(gc.collect)
