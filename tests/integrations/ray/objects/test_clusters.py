"""Several nodes, their deaths, and their memory. Each test has a cluster of its own."""

import contextlib
import os

import pytest
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorway as tw
from support import jobs
from support.cluster import node
from support.jobs import MIB, actor, get, held, is_sample, run, sample
from support.processes import eventually

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def head(capacity=None, store=256 * MIB):
    os.environ["RAY_health_check_period_ms"] = "500"  # noqa: SIM112
    address = jobs.start(
        capacity,
        address="local",
        num_cpus=1,
        resources={"host1": 1},
        object_store_memory=store,
        include_dashboard=False,
        _node_ip_address="198.18.0.1" if "TENSORWAY_TEST_HOSTS" in os.environ else None,
    )
    try:
        yield address
    finally:
        ray.shutdown()


def test_bytes_reach_each_host_once_and_copies_go_with_their_value(spawn, sealed, hosts):
    size = 96 * MIB

    def read(array):
        return is_sample(array, 1, size), jobs.latest()[0]

    def paths():
        return {each.path for each in tw.stats().transfers}

    def program():
        with head() as address, node(address, 2), node(address, 3):
            readers = [actor(host=host) for host in (2, 2, 2, 2, 3)]
            nodes = set(get([reader.call.remote(jobs.here) for reader in readers]))
            warm = ray.put(sample(0))  # Starting the units takes bytes too.
            get([each.call.remote(len, warm) for each in readers])
            del warm
            for each in nodes:
                jobs.await_nothing_held(each)
            ref, before = ray.put(sample(1, size)), sum(map(jobs.sent, (1, 2, 3)))
            assert get([each.call.remote(read, ref) for each in readers]) == [(True, "shm")] * 5
            assert run(readers[0], read, ref) == (True, "shm")
            assert 2 * size < sum(map(jobs.sent, (1, 2, 3))) - before < 2 * size * 1.05
            assert [(held(each), jobs.in_unit(paths, each)) for each in nodes] == [
                ([size], {"tcp"})
            ] * 2
            del ref
            for each in jobs.here(), *nodes:
                jobs.await_nothing_held(each)

    spawn()(program)


def test_a_dead_node_loses_only_what_plain_ray_loses(spawn, sealed, hosts):
    @ray.remote(num_cpus=0)
    def double(array):
        return array * 2

    def program():
        with head() as address, node(address, 3):
            with node(address, 2):
                producer = actor(host=2)
                there = NodeAffinitySchedulingStrategy(run(producer, jobs.here), soft=True)
                restarting = actor(
                    resources={}, scheduling_strategy=there, max_restarts=1, max_task_retries=1
                )
                far = double.options(scheduling_strategy=there)
                # Nothing names the inputs of these two any more, but for their lineage.
                rebuilt = [
                    far.remote(sample(1)),
                    far.remote((nearby := actor()).call.remote(sample, 2)),
                    restarting.call.remote(sample, 3),
                ]
                unread = producer.call.remote(sample, 4)
                copied = producer.call.remote(sample, 5, 5 * MIB)
                ray.wait([*rebuilt, unread], num_returns=4, timeout=jobs.TIMEOUT, fetch_local=False)
                assert is_sample(get(copied), 5, 5 * MIB)
                ray.kill(nearby)
            eventually(lambda: sum(each["Alive"] for each in ray.nodes()) == 2, jobs.TIMEOUT)

            first, second, third = get(rebuilt)
            assert is_sample(first // 2, 1) and is_sample(second // 2, 2) and is_sample(third, 3)
            with pytest.raises(exceptions.ObjectLostError):
                get(unread)
            assert is_sample(get(copied), 5, 5 * MIB) and 5 * MIB in held()
            assert run(actor(host=3), is_sample, copied, 5, 5 * MIB)
            del copied
            eventually(lambda: 5 * MIB not in held())

    spawn()(program)


def test_twice_the_unit_and_the_store_together_all_come_back_and_then_the_unit_ends(spawn, sealed):
    def program():
        with head(capacity="96MiB", store=96 * MIB):
            producer = actor()
            refs = [producer.call.remote(sample, seed, 16 * MIB) for seed in range(24)]
            ray.wait(refs, num_returns=24, timeout=jobs.TIMEOUT, fetch_local=False)
            assert 64 * MIB <= sum(held()) <= 96 * MIB
            assert all(is_sample(get(ref), seed, 16 * MIB) for seed, ref in enumerate(refs))
            assert all(is_sample(it, seed, 16 * MIB) for seed, it in enumerate(get(refs)))
            del refs, producer
            eventually(lambda: not ray.util.list_named_actors(all_namespaces=True), 60)
            assert is_sample(get(ray.put(sample(1))), 1) and jobs.latest()[0] == "shm"

    spawn()(program)
