"""Ray counts the refs that travel through it, and a value lives as long as any of them."""

import asyncio
import gc
import os
import pickle
import subprocess
import sys

import pytest
import ray
from ray.dag import InputNode

import tensorway as tw
from objects.test_lifetimes import churn, counted, live, reads
from support import TESTS
from support.cluster import get, run, start_worker
from support.processes import eventually, kept
from support.samples import is_noise


@pytest.mark.parametrize(
    "count",
    [pytest.param(1000, marks=pytest.mark.slow), pytest.param(100_000, marks=pytest.mark.manual)],
)
def test_refs_that_are_dropped_under_ray_leave_nothing(actors, count):
    def churn_through(reader):
        return churn(count, lambda refs: run(reader, lambda refs: len(tw.get(refs)), refs))

    memory, descriptors = ray.get(actors[0].call.remote(churn_through, actors[1]))
    assert memory < 16 and descriptors <= 2


def test_ray_counts_a_ref_wherever_it_takes_it(actors):
    source, holder, other = actors
    result = source.call.remote(lambda: [counted(1), counted(2)["w"], tw.merge([counted(3)])])
    run(holder, lambda refs: kept.update(refs=refs), result)
    del result
    stored = run(holder, lambda: [ray.put(kept.pop("refs"))])[0]
    run(holder, gc.collect)
    whole, part, merged = get(stored)
    del stored
    assert run(other, reads, whole, 1) and run(other, reads, merged, 3)
    del whole, merged
    eventually(lambda: run(source, live) == 1)
    assert is_noise(tw.get(part), 2, 1000)
    del part
    eventually(lambda: run(source, live) == 0)


def test_an_argument_that_its_caller_drops_at_once_still_arrives(actors):
    results = [actors[0].call.remote(reads, counted(seed), seed) for seed in range(20)]
    assert all(get(results))
    del results
    eventually(lambda: live() == 0)


@pytest.mark.slow
def test_a_ref_outlives_the_actor_that_has_passed_it_on(actors):
    source, middle = actors[0], start_worker()
    for name in "dropped", "held":
        run(middle, lambda ref, name: kept.update({name: ref}), source.call.remote(counted), name)
    dropped = run(middle, lambda: kept.pop("dropped"))
    assert reads(dropped)
    del dropped
    eventually(lambda: run(source, live) == 1)

    marker = source.call.remote(lambda: tw.put(0, label="marker"))
    run(middle, lambda marker: kept.update(marker=marker), marker)
    del marker
    with run(middle, lambda: kept["held"]) as held:
        ray.kill(middle)
        eventually(lambda: run(source, live, "marker") == 0)
        assert reads(held)


@pytest.mark.slow
def test_an_async_actors_overlapping_calls_and_a_restart_each_find_their_values(cluster):
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
    class Overlapping:
        def __init__(self, ref):
            assert reads(ref)

        async def make(self, seed):
            await asyncio.sleep(0.05)
            return counted(seed)

        async def look(self):
            return os.getpid(), live()

    given = counted()
    actor, argument = Overlapping.remote(given), given._unheld()
    del given
    refs = get([actor.make.remote(seed) for seed in range(12)])
    assert all(reads(ref, seed) for seed, ref in enumerate(refs))
    del refs
    pid = get(actor.look.remote())[0]
    eventually(lambda: get(actor.look.remote()) == (pid, 0))
    ray.kill(actor, no_restart=False)
    eventually(lambda: get(actor.look.remote())[0] != pid, 120)
    argument.release()


class PicklesItself:
    def __init__(self, ref):
        self.ref = ref

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.ref),)


def test_a_ref_that_leaves_ray_or_that_ray_cannot_count_lives_until_its_release(actors):
    source, holder, _ = actors
    token = run(holder, tw.Ref.to_token, source.call.remote(counted, 1))
    refs = [tw.Ref.from_token(token), run(source, lambda: PicklesItself(counted(1)))]
    marker = run(source, lambda: tw.put(0, label="marker"))
    del marker
    eventually(lambda: run(source, live, "marker") == 0)
    assert all(reads(ref, 1) for ref in refs)
    for ref in refs:
        ref.release()
    assert run(source, live) == 0


@pytest.mark.slow
def test_a_ref_survives_the_channels_of_a_compiled_graph(cluster):
    source = start_worker()
    with InputNode() as seed:
        graph = source.call.bind(counted, seed).experimental_compile()
    try:
        refs = [ray.get(graph.execute(seed)) for seed in range(20)]
        assert all(reads(ref, seed) for seed, ref in enumerate(refs))
    finally:
        graph.teardown()


IDLE_WORKERS = """
import os, time
import ray
import tensorway as tw
from support.processes import eventually, has_ended

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)

@ray.remote(num_cpus=0.1)
def produce(folder, holds):
    open(f"{folder}/{os.getpid()}", "w").close()
    eventually(lambda: len(os.listdir(folder)) == 4, 120)
    return os.getpid(), tw.put(os.getpid()) if holds else None

results = ray.get([produce.remote(os.environ["FOLDER"], rank < 2) for rank in range(4)])
eventually(lambda: all(has_ended(pid) for pid, ref in results if ref is None), 120)
pids = [pid for pid, _ in results[:2]]
assert tw.get([ref for _, ref in results[:2]]) == pids
del results
eventually(lambda: any(map(has_ended, pids)), 120)

stored = ray.put(tw.put(0))
ray.shutdown()
eventually(lambda: not tw.stats().refs)
"""


@pytest.mark.slow
def test_an_idle_worker_lasts_as_long_as_its_values_and_a_shutdown_frees_the_drivers(
    sealed, tmp_path
):
    env = os.environ | {"FOLDER": str(tmp_path), "PYTHONPATH": str(TESTS)}
    subprocess.run([sys.executable, "-c", IDLE_WORKERS], env=env, check=True)


@ray.remote(num_cpus=0)
class Async:
    async def make(self, seed, *held):
        return counted(seed)


@pytest.mark.slow
def test_async_actors_return_refs_while_they_hold_each_others(cluster):
    first, second = Async.remote(), Async.remote()
    seeds = range(8)
    theirs = get([first.make.remote(seed) for seed in seeds])
    ours = get([second.make.remote(seed, *theirs) for seed in seeds])
    assert all(reads(refs[seed], seed) for refs in (theirs, ours) for seed in seeds)
