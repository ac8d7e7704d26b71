"""Tensors on a device through Ray Direct Transport and TransferQueue."""

import pytest
import ray
import torch
import transfer_queue as tq
from ray.experimental import set_target_for_ref
from tensordict import TensorDict

from support import devices
from support.cluster import get, run, start_worker
from support.devices import assert_same, sample, to_device
from support.queues import running

COUNT = 2**19 + 1


@pytest.fixture(scope="module")
def pair(cluster, doubles):
    actors = start_worker(), start_worker()
    get([actor.call.remote(devices.install, doubles / "libcuda.so.1") for actor in actors])
    yield actors
    assert [run(actor, devices.breaches) for actor in actors] == [0, 0]
    for actor in actors:
        ray.kill(actor)


def computed_late():
    tensor, result = to_device(torch.zeros(COUNT)), to_device(sample(COUNT))
    devices.delay()
    return {"device": tensor.copy_(result), "host": sample(3)}


def places(value):
    assert_same(value["device"], sample(COUNT))
    assert_same(value["host"], sample(3))
    return value["device"].device.type, value["host"].device.type, devices.latest()


@pytest.mark.parametrize("method", ["lend", "copy"])
def test_a_hop_lands_each_tensor_on_its_kind_of_device(pair, method):
    ref = getattr(pair[0], method).remote(computed_late)
    assert run(pair[1], places, ref) == ("toy", "cpu", ("ipc", None))


def test_rays_targets_override_that(pair):
    ref = pair[0].lend.remote(computed_late)
    ray.experimental.set_target_device_for_ref(ref, "cpu")
    assert places(get(ref)) == ("cpu", "cpu", ("shm", None))

    def into_the_device(refs):
        set_target_for_ref(
            refs[0], targets := [to_device(torch.zeros(COUNT)), to_device(torch.zeros(3))]
        )
        assert get(refs[0])["device"] is targets[0]
        return places({"device": targets[0], "host": targets[1]})[:2]

    assert run(pair[1], into_the_device, [ref]) == ("toy", "toy")


@pytest.mark.slow
def test_the_queue_takes_a_batch_from_a_device_and_gives_it_on_the_host(pair):
    def write():
        tq.init()
        rows = computed_late()["device"][1:].view(2, -1)
        tq.kv_batch_put(["a", "b"], "train", TensorDict({"rows": rows}, batch_size=2))

    with running():
        run(pair[0], write)
        rows = tq.kv_batch_get(["b", "a"], "train")["rows"]
    for row, expected in zip(rows.unbind(), sample(COUNT)[1:].view(2, -1).flip(0), strict=True):
        assert row.is_cpu
        assert_same(row, expected)
