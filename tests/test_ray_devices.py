"""Tensors on a device through Ray Direct Transport and TransferQueue."""

import gear
import pytest
import ray
import torch
import transfer_queue as tq
from cluster import get, run, start_worker
from gear import same, sample, up
from queues import running
from ray.experimental import set_target_device_for_ref, set_target_for_ref
from tensordict import TensorDict

COUNT = 2**19 + 1


@pytest.fixture(scope="module")
def pair(cluster, doubles):
    actors = start_worker(), start_worker()
    get([actor.call.remote(gear.fit, doubles / "libcuda.so.1") for actor in actors])
    yield actors
    assert [run(actor, gear.breaches) for actor in actors] == [0, 0]
    for actor in actors:
        ray.kill(actor)


def computed_late():
    tensor, result = up(torch.zeros(COUNT)), up(sample(COUNT))
    gear.delay()
    return {"device": tensor.copy_(result), "host": sample(3)}


def places(value):
    same(value["device"], sample(COUNT))
    same(value["host"], sample(3))
    return value["device"].device.type, value["host"].device.type, gear.latest()


@pytest.mark.parametrize("method", ["lend", "copy"])
def test_a_hop_lands_each_tensor_on_its_kind_of_device(pair, method):
    ref = getattr(pair[0], method).remote(computed_late)
    assert run(pair[1], places, ref) == ("toy", "cpu", ("ipc", None))


def test_rays_targets_override_that(pair):
    ref = pair[0].lend.remote(computed_late)
    set_target_device_for_ref(ref, "cpu")
    assert places(get(ref)) == ("cpu", "cpu", ("shm", None))

    def into_the_device(refs):
        set_target_for_ref(refs[0], targets := [up(torch.zeros(COUNT)), up(torch.zeros(3))])
        assert get(refs[0])["device"] is targets[0]
        return places({"device": targets[0], "host": targets[1]})[:2]

    assert run(pair[1], into_the_device, [ref]) == ("toy", "toy")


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
        same(row, expected)
