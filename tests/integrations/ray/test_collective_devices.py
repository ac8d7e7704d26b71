"""Tensors on devices in Ray's groups, in collectives on refs and in compiled graphs."""

import numpy as np
import pytest
import ray
import ray.util.collective as col
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.experimental import collective as rays

import tensorway as tw
from devices.test_collectives import nccl_calls, use_nccl
from integrations.ray.test_collective import as_tensor, call, expected, rows
from support import devices
from support.cluster import get, run, start_worker
from tensorway.ray import collective, dag


@pytest.fixture(scope="module")
def fitted_actors(cluster, doubles):
    pair = [start_worker() for _ in range(2)]
    libraries = doubles / "libother.so", doubles / "libcuda.so.1"
    get(
        [
            actor.call.remote(devices.install, path)
            for actor, path in zip(pair, libraries, strict=True)
        ]
    )
    yield pair
    for actor in pair:
        ray.kill(actor)


@pytest.fixture(params=["staged", "nccl"])
def pair(request, fitted_actors):
    for rank, actor in enumerate(fitted_actors):
        run(actor, use_nccl, f"GPU-{rank}" if request.param == "nccl" else None)
    yield fitted_actors
    for actor in fitted_actors:
        assert bool(run(actor, nccl_calls)) == (request.param == "nccl")
        assert run(actor, devices.breaches) == 0


def state(rank, place=torch.clone, mixed=True):
    tied = place(rows(rank))
    value = {"embed": tied, "head": tied, "flat": tied.view(-1), "none": place(torch.empty(0, 2))}
    value |= {"turned": place(rows(rank, 4).long()).t(), "gaps": place(rows(rank, 12))[::2]}
    return value | ({"host": rows(rank), "array": np.arange(4) + rank} if mixed else {})


def late(rank, mixed):
    """The device has yet to write these when they are returned."""

    def place(tensor):
        ready = devices.to_device(tensor)
        devices.delay(0.01)
        return torch.empty_like(ready).copy_(ready)

    return state(rank, place, mixed)


def report(value):
    """Where each tensor is, and its contents."""
    tensors = {key: as_tensor(tensor) for key, tensor in value.items()}
    return {key: (tensor.device.type, tensor.tolist()) for key, tensor in tensors.items()}


def wanted(kind, rank, mixed, device="toy"):
    states = [state(each, mixed=mixed) for each in range(2)]
    return {
        key: (
            "cpu" if key in ("host", "array") else device,
            expected(kind, [as_tensor(one[key]) for one in states], 1)(rank).tolist(),
        )
        for key in states[0]
    }


def test_collectives_on_refs_leave_each_tensor_on_its_device(pair):
    for index, kind in enumerate(collective.__all__):
        mixed = index % 3 == 0
        inputs = [actor.lend.remote(late, rank, mixed) for rank, actor in enumerate(pair)]
        for rank, result in enumerate(call(kind, inputs, pair, 1)):
            assert run(pair[rank], report, result) == wanted(kind, rank, mixed), kind
        assert run(pair[0], report, inputs[0]) == wanted("gather", 0, mixed)


def test_actors_without_the_device_reduce_with_those_that_have_it_or_ask_for_the_cpu(
    fitted_actors, actors
):
    members = [actors[0], fitted_actors[0]]
    inputs = [members[0].lend.remote(state, 0), members[1].lend.remote(late, 1, True)]
    for rank, result in enumerate(collective.allreduce(inputs, members)):
        assert run(members[rank], report, result) == wanted(
            "allreduce", rank, True, ("cpu", "toy")[rank]
        )
    with pytest.raises(tw.ConfigError, match='pass device="cpu"'):
        get(collective.broadcast(inputs[1], members)[0])
    for rank, copy in enumerate(collective.broadcast(inputs[1], members, device="cpu")):
        assert run(members[rank], report, copy) == wanted("broadcast", rank, True, "cpu")


def test_a_graph_runs_collectives_and_edges_on_devices(pair):
    with InputNode() as mixed:
        nodes = [actor.call.bind(late, rank, mixed) for rank, actor in enumerate(pair)]
    results = [*dag.allreduce.bind(nodes), *dag.broadcast.bind(1, nodes)]
    lone = [actor.call.bind(lambda value: value["embed"], nodes[r]) for r, actor in enumerate(pair)]
    sums = rays.allreduce.bind(lone, transport=dag.Communicator(pair))
    edge = dag.direct(pair[1].call.bind(late, 1, mixed))
    outputs = [pair[index % 2].call.bind(report, node) for index, node in enumerate(results)]
    outputs.append(pair[0].call.bind(report, edge))
    for actor, node in zip(pair, sums, strict=True):
        outputs.append(dag.direct(actor.call.bind(lambda sum: sum, node), device="cpu"))
    graph = MultiOutputNode(outputs).experimental_compile()
    try:
        for mixed in False, True:
            *reports, first, second = get(graph.execute(mixed))
            kinds = ["allreduce"] * 2 + ["broadcast"] * 3
            assert reports == [wanted(kind, 0, mixed) for kind in kinds]
            assert first.tolist() == second.tolist() == (rows(0) + rows(1)).tolist()
    finally:
        graph.teardown()


def in_rays_group(rank):
    col.init_collective_group(2, rank, "tensorway", "on devices")
    col.allreduce(total := devices.to_device(rows(rank)), "on devices")
    col.destroy_collective_group("on devices")
    return total.tolist()


def test_rays_backend_takes_them(pair):
    totals = get([actor.call.remote(in_rays_group, rank) for rank, actor in enumerate(pair)])
    assert totals == [(rows(0) + rows(1)).tolist()] * 2
