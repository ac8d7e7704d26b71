"""Ray counts the refs that travel through it, and a value lives as long as any of them."""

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
"""


@pytest.mark.slow
def test_ray_ends_an_idle_worker_only_once_its_values_have_gone(sealed, tmp_path):
    env = os.environ | {"FOLDER": str(tmp_path), "PYTHONPATH": str(TESTS)}
    subprocess.run([sys.executable, "-c", IDLE_WORKERS], env=env, check=True)
