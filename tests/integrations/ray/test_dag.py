"""Collectives and tensor edges in real compiled graphs."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.experimental import collective as rays
from ray.experimental.util.types import ReduceOp

import tensorway as tw
from support.cluster import TIMEOUT, get, run
from support.processes import eventually, kept
from tensorway.ray import dag


# On the driver's host: a teardown with values in flight between nodes can crash Ray's raylet.
@ray.remote(num_cpus=0, resources={"host1": 0.001})
class Plain:
    """It has no GPU and no option for tensors."""

    def send_tensor(self, value):
        if isinstance(value, Exception):
            raise value
        return value

    def recv_tensor(self, tensor):
        return tensor

    def call(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def workers(cluster):
    started = [Plain.remote() for _ in range(3)]
    get([worker.call.remote(rows, 0) for worker in started])  # They all load torch at once.
    return started


@contextlib.contextmanager
def compiled(outputs, **options):
    graph = MultiOutputNode(outputs).experimental_compile(**options)
    try:
        yield graph
    finally:
        graph.teardown()


def sent(workers):
    with InputNode() as inp:
        return [worker.send_tensor.bind(inp[i]) for i, worker in enumerate(workers)]


def rows(seed, count=6):
    return torch.arange(count * 2.0).reshape(count, 2) + 100 * seed


def same(results, wanted):
    return len(results) == len(wanted) and all(map(torch.equal, results, wanted))


def test_broadcast_and_reduce_run_as_in_rays_proposal(workers):
    with InputNode() as inp:
        computes = [w.send_tensor.bind(inp[i]) for i, w in enumerate(workers)]
        results = dag.broadcast.bind(computes[0], computes)
        graph = MultiOutputNode([w.recv_tensor.bind(r) for w, r in zip(workers, results)])  # noqa: B905
    graph = graph.experimental_compile()
    for value in (rows(1), rows(2, 1000).t(), torch.tensor(True)):
        assert same(get(graph.execute(value, None, "anything")), [value] * 3)
    state = get(graph.execute({"step": 3, "w": np.arange(4)}, None, None))[2]
    assert state["step"] == 3 and state["w"].tolist() == [0, 1, 2, 3]
    graph.teardown()

    with InputNode() as inp:
        computes = [w.send_tensor.bind(inp[i]) for i, w in enumerate(workers)]
        results = dag.reduce.bind(computes[0], computes, op=ReduceOp.SUM)
    with compiled([w.recv_tensor.bind(r) for w, r in zip(workers, results, strict=True)]) as graph:
        a, b, c = map(rows, range(3))
        assert same(get(graph.execute(a, b, c)), [a + b + c, b, c])


def every_collective(workers):
    nodes = sent(workers)
    return [
        *dag.broadcast.bind(nodes[2], nodes),
        *dag.reduce.bind(nodes[1], nodes, op=ReduceOp.MAX),
        *dag.gather.bind(nodes[1], nodes),
        *dag.allreduce.bind(nodes[:0:-1], ReduceOp.AVG),
        *dag.allgather.bind(dag.reducescatter.bind(nodes)),
        *nodes,
    ]


def every_result(a, b, c):
    most, joined = a.maximum(b).maximum(c), torch.cat([a, b, c])
    return [c, c, c, a, most, c, a, joined, c, *[(b + c) / 2] * 2, *[a + b + c] * 3, a, b, c]


def test_several_collectives_pipeline_with_any_root_and_changing_shapes(workers):
    with compiled(every_collective(workers)) as graph:
        rounds = [[rows(n * (rank - 1), 3 * n) for rank in range(3)] for n in (1, 700, 0, 2, 5)]
        running = [graph.execute(*inputs) for inputs in rounds]
        for inputs, refs in zip(rounds, running, strict=True):
            assert same(get(refs), every_result(*inputs))


def test_execute_async_works_with_collectives_and_direct_edges(workers):
    async def main():
        outputs = [dag.direct(node) for node in dag.allreduce.bind(sent(workers[:2]))]
        with compiled(outputs, enable_asyncio=True) as graph:
            running = [await graph.execute_async(rows(n), rows(1)) for n in range(4)]
            for n, futures in enumerate(running):
                assert same([await future for future in futures], [rows(n) + rows(1)] * 2)

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))


def note(name, value):
    kept.setdefault(name, []).append(value.tolist())


def test_a_raising_task_fails_that_execution_on_all_ranks_and_no_other(workers):
    """Only the other ranks' results reach the driver unhandled, so the error came from them."""
    nodes = sent(workers)
    results = dag.allreduce.bind(dag.broadcast.bind(0, dag.allreduce.bind(nodes)))
    notes = [w.call.bind(note, "seen", r) for w, r in zip(workers, results, strict=True)]
    with compiled(notes) as graph:
        one = torch.ones(1)
        rounds = [[one * n] * 3 for n in range(5)]
        rounds[0][2] = rounds[3][1] = KeyError("the missing batch")
        for n, refs in enumerate([graph.execute(*inputs) for inputs in rounds]):
            for ref in refs:
                with (
                    pytest.raises(KeyError, match="the missing batch")
                    if n in (0, 3)
                    else contextlib.nullcontext()
                ):
                    get(ref)
        for inputs, error, words in [
            ((one, one, torch.ones(1, 1)), tw.MismatchError, r"rank 2, .*\[1, 1\]"),
            ((one, one, torch.ones(100_000)), tw.MismatchError, r"rank 2, .*\[100000\]"),
            ((one, "text", one), TypeError, "holds no tensor"),
        ]:
            with pytest.raises(error, match=words):
                get(graph.execute(*inputs))
        get(graph.execute(one, torch.ones(1, requires_grad=True), torch.ones(2)[::2]))
    for worker in workers:
        assert run(worker, lambda: kept.pop("seen")) == [[9], [18], [36], [9]]


def test_bad_arguments_are_refused_at_the_bind_and_leave_the_graph_usable(workers):
    nodes, other = sent(workers[:2]), sent(workers)
    for kind, words, bind in [
        (tw.ConfigError, "not one of the nodes", lambda: dag.broadcast.bind(other[2], nodes)),
        (tw.ConfigError, "root is 2", lambda: dag.gather.bind(2, nodes)),
        (tw.ConfigError, "is both", lambda: dag.allreduce.bind([nodes[0], other[0]])),
        (tw.ConfigError, "nodes is empty", lambda: dag.allgather.bind([])),
        (tw.ConfigError, "op is 'median'", lambda: dag.reduce.bind(0, nodes, op="median")),
        (TypeError, "bound method", lambda: dag.allreduce.bind(workers)),
        (TypeError, "direct takes", lambda: dag.direct(workers[0])),
        (tw.ConfigError, "is both", lambda: dag.Communicator(workers[:1] * 2)),
    ]:
        with pytest.raises(kind, match=words):
            bind()
    with compiled(dag.allreduce.bind(nodes, op="band")) as graph:
        with pytest.raises(tw.MismatchError, match="op=band means nothing"):
            get(graph.execute(rows(0), rows(1)))
        assert same(get(graph.execute(torch.tensor(6), torch.tensor(3))), [torch.tensor(2)] * 2)


def test_rays_own_collectives_take_the_communicator_and_never_pair_two_rounds(workers):
    nodes, transport = sent(workers[:2]), dag.Communicator(workers[:2])
    outputs = [
        *rays.allreduce.bind(nodes, ReduceOp.MAX, transport=transport),
        *rays.allgather.bind(rays.reducescatter.bind(nodes, transport=transport), transport),
    ]
    with compiled(outputs) as graph:
        for n in range(3):
            with pytest.raises(KeyError, match="the missing batch"):
                get(graph.execute(*[rows(9), KeyError("the missing batch")][:: (-1) ** n]))
            a, b = rows(n, 2 + 2 * n), rows(5, 2 + 2 * n)
            assert same(get(graph.execute(a, b)), [b, b, a + b, a + b])
        # This leaves rank 0 waiting, and the teardown must end that.
        with pytest.raises(KeyError):
            get(graph.execute(rows(0), KeyError()))
    eventually(lambda: [run(worker, belongings)[:2] for worker in workers] == [(0, 0)] * 3)


def reuse(seed):
    """Returns the same memory every time."""
    return {"seed": seed, "rows": kept.setdefault("rows", rows(0, 300_000)).fill_(seed)}


def summary(value):
    return value["rows"].unique().tolist(), tw.stats().transfers[-1].path


@pytest.mark.slow
def test_a_direct_edge_reaches_both_hosts_and_the_driver_and_leaves_rdt_on(actors, far_actor):
    source, near = actors[:2]
    assert same([get(source.lend.remote(rows, 1))], [rows(1)])
    with InputNode() as inp:
        edge = dag.direct(source.call.bind(reuse, inp))
        readers = [actor.call.bind(summary, edge) for actor in (near, far_actor)]
        own = source.call.bind(lambda value: value["rows"] is kept["rows"], edge)
    with compiled([*readers, own, edge]) as graph:
        for seed, refs in enumerate([graph.execute(seed) for seed in range(4)]):
            *seen, value = get(refs)
            assert seen == [([seed], "shm"), ([seed], "tcp"), True]
            assert value["seed"] == seed and value["rows"].eq(seed).all()
    ref = source.lend.remote(rows, 2, 1000)
    assert same([get(ref)], [rows(2, 1000)])
    assert (tw.stats().transfers[-1].label, tw.stats().transfers[-1].nbytes) == (
        f"ObjectRef({ref.hex()})",
        8000,
    )
    run(source, lambda: kept.pop("rows").numel())


def test_a_large_edge_is_mapped_and_stays_whole_through_later_executions(workers):
    count = 1 << 19
    with InputNode() as inp:
        edge = dag.direct(workers[0].call.bind(rows, inp, count))
    with compiled([edge]) as graph:
        results = [get(graph.execute(seed))[0] for seed in range(4)]
        assert tw.stats().transfers[-1].mapped == 8 * count
    assert same(results, [rows(seed, count) for seed in range(4)])


def test_a_direct_edge_carries_inputs_and_errors_and_frees_what_is_never_read(workers):
    def make(value):
        return threading.Lock() if value is None else value + 1

    with InputNode() as inp:
        first = dag.direct(workers[0].call.bind(make, dag.direct(inp)))
        second = dag.direct(workers[1].recv_tensor.bind(first))
    with compiled([second]) as graph:
        with pytest.raises(TypeError, match="cannot send value"):
            get(graph.execute(None))
        with pytest.raises(TypeError, match="can only concatenate"):
            get(graph.execute("text"))
        graph.execute(rows(0))
        assert same(get(graph.execute(rows(1))), [rows(1) + 1])
        assert [run(worker, belongings)[2] for worker in workers[:2]] == [0, 0]


def belongings():
    """Groups, Ray's communicators, values, and a group's shared memory."""
    from ray.experimental.channel import ChannelContext

    from tensorway.ray.dag import _group

    with open("/proc/self/maps") as maps:
        rings = sum("memfd:tensorway-channel" in line for line in maps)
    communicators = len(ChannelContext.get_current().communicators)
    return len(_group._groups), communicators, len(tw.stats().refs), rings


@pytest.mark.slow
def test_teardown_frees_everything_even_in_mid_flight_and_the_actors_compile_again(workers):
    def usage():
        gc.collect()  # Ray keeps the error of a call that a teardown ends in a reference cycle.
        pool = tw.stats().pool
        return len(os.listdir("/proc/self/fd")), pool.used + pool.mapped, belongings()

    def cycle():
        outputs = [dag.direct(node) for node in dag.allreduce.bind(sent(workers[:2]))]
        with compiled(outputs) as graph:
            assert same(get(graph.execute(rows(0), rows(1))), [rows(0) + rows(1)] * 2)
            unread = [graph.execute(rows(0), rows(1)) for _ in range(3)]
            eventually(lambda: run(workers[0], belongings)[2] > 0)
        return unread

    cycle()
    before = run(workers[0], usage)[0]
    cycle()
    cycle()
    eventually(lambda: run(workers[0], usage)[1:] == (0, (0, 0, 0, 0)))
    eventually(lambda: run(workers[0], usage)[0] <= before)


@pytest.mark.slow
def test_a_dead_actor_is_named_and_the_others_compile_again(workers):
    def exit_at_zero(value):
        return value if value[0, 0] else os._exit(1)

    victim = Plain.remote()
    with InputNode() as inp:
        nodes = [workers[0].send_tensor.bind(inp), victim.call.bind(exit_at_zero, inp)]
    with compiled(dag.allreduce.bind(nodes)) as graph:
        # Ray's driver crashes if an actor dies before the driver has first read its channel.
        assert same(get(graph.execute(rows(1))), [2 * rows(1)] * 2)
        name = victim._actor_id.hex()
        with pytest.raises(Exception, match=name):
            get(graph.execute(rows(0))[0])
    with compiled(dag.allreduce.bind(sent(workers[:2]))) as graph:
        assert same(get(graph.execute(rows(0), rows(1))), [rows(0) + rows(1)] * 2)


def test_an_unsupported_ray_is_refused_clearly_and_the_rest_still_works():
    script = """
import ray.dag.collective_node, tensorway as tw
del ray.dag.collective_node._CollectiveOperation
try:
    import tensorway.ray.dag
except tw.ConfigError as error:
    print(error)
from tensorway.ray import collective
print(tw.get(tw.put("it works")), collective.allreduce.__name__)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT)
    assert "tensorway.ray.dag does not support Ray" in said and "_CollectiveOperation" in said
    assert said.endswith("it works allreduce\n")
