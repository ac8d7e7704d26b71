"""Collectives from the driver, on refs."""

import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
import torch
from ray.experimental import internal_kv
from ray.experimental.util.types import ReduceOp

import tensorway as tw
from support.cluster import TIMEOUT, get, run, start_worker
from support.processes import eventually, has_ended, kept
from tensorway.ray import collective


def rows(rank, count=6):
    return torch.arange(count * 2.0).reshape(count, 2) + 100 * rank


def state(rank):
    """Mixed types, a transpose, gaps, a tie, no elements, and keys in each rank's own order."""
    tied = rows(rank)
    entries = {
        "embed": tied,
        "head": tied,
        "flat": tied.view(-1),
        "half": torch.nn.Parameter(torch.full((3,), rank + 1, dtype=torch.bfloat16)),
        "turned": torch.arange(18).reshape(3, 6).t() * (rank + 1),
        "gaps": rows(rank, 12)[::2],
        "none": torch.empty(0, 4),
        "array": np.arange(6, dtype=np.int32) + rank,
    }
    return dict(random.Random(rank).sample(sorted(entries.items()), len(entries)))


def as_tensor(tensor):
    return torch.as_tensor(tensor).detach()


def expected(kind, values, root):
    """What one process computes."""
    size, total, joined = len(values), sum(values[1:], values[0]), torch.cat(values)
    return {
        "broadcast": lambda rank: values[root],
        "allreduce": lambda rank: total,
        "reduce": lambda rank: total if rank == root else values[rank],
        "allgather": lambda rank: joined,
        "gather": lambda rank: joined if rank == root else values[rank],
        "reducescatter": lambda rank: total.tensor_split(size)[rank],
        "scatter": lambda rank: values[root].tensor_split(size)[rank],
        "alltoall": lambda rank: torch.cat([value.tensor_split(size)[rank] for value in values]),
    }[kind]


def call(kind, refs, actors, root):
    if kind == "broadcast":
        return collective.broadcast(refs[root], actors)
    rooted = {"root": actors[root]} if kind in ("reduce", "gather", "scatter") else {}
    return getattr(collective, kind)(refs, actors, **rooted)


def returned(actors, function, *args):
    return [actor.copy.remote(function, rank, *args) for rank, actor in enumerate(actors)]


def assert_sums(actors):
    total = sum(rows(rank) for rank in range(len(actors)))
    for result in get(collective.allreduce(returned(actors, rows), actors)):
        assert torch.equal(result, total)


def held():
    from tensorway.ray.collective import _steps

    threads = sum(thread.name == "tensorway-collective" for thread in threading.enumerate())
    return len(_steps._jobs) + threads, [
        ref.label for ref in tw.stats().refs if "rank" in ref.label
    ]


def groups():
    from tensorway.ray.collective import _steps

    return {members: group.key for members, group in _steps._idle._groups.items()}


def group_of(actors):
    return run(actors[0], groups).get(tuple(map(repr, actors)))


@pytest.mark.parametrize("kind", collective.__all__)
def test_each_collective_gives_what_one_process_computes_and_changes_no_input(actors, kind):
    inputs = returned(actors, rows)
    wanted = expected(kind, [rows(rank) for rank in range(3)], 1)
    for rank, result in enumerate(get(call(kind, inputs, actors, 1))):
        assert torch.equal(result, wanted(rank))
    for rank, value in enumerate(get(inputs)):
        assert torch.equal(value, rows(rank))


@pytest.mark.parametrize("kind", collective.__all__)
def test_a_whole_state_dict_keeps_its_structure_types_and_ties(actors, kind):
    states = [state(rank) for rank in range(3)]
    for rank, result in enumerate(get(call(kind, returned(actors, state), actors, 2))):
        assert result.keys() == states[0].keys()
        assert result["head"].data_ptr() == result["embed"].data_ptr()
        for key, tensor in result.items():
            wanted = expected(kind, [as_tensor(one[key]) for one in states], 2)(rank)
            assert type(tensor) is type(states[0][key])
            torch.testing.assert_close(as_tensor(tensor), wanted, rtol=0, atol=0)


def test_large_values_are_reduced_exactly_whatever_their_length(actors):
    def make(rank):
        return [torch.arange(n) * (rank + 1) for n in (600_000, 600_001, 5)]

    for result in get(collective.allreduce(returned(actors, make), actors)):
        assert all(map(torch.equal, result, make(5)))


@pytest.mark.parametrize(
    ("op", "wanted"), [("avg", 3.0), (ReduceOp.MAX, 4.0), (ReduceOp.PRODUCT, 24.0), ("min", 2.0)]
)
def test_op_takes_names_and_rays_own(actors, op, wanted):
    refs = returned(actors, lambda rank: torch.tensor(rank + 2.0))
    assert [t.item() for t in get(collective.allreduce(refs, actors, op=op))] == [wanted] * 3


def test_scalars_gather_into_a_vector_and_one_actor_is_a_group(actors):
    refs = returned(actors, torch.tensor)
    assert get(collective.allgather(refs, actors)[2]).tolist() == [0, 1, 2]
    assert_sums(actors[:1])


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_results_stay_on_the_actors_until_their_refs_are_dropped(actors, make):
    def lent_bytes():
        return sum(ref.nbytes for ref in tw.stats().refs)

    before = tw.stats().transfers[-1:], run(actors[1], lent_bytes)
    results = collective.allreduce([ray.put(make(1000))] * 3, actors)
    assert run(actors[0], lambda value: float(value.sum()), results[1]) == 3000
    assert run(actors[1], lent_bytes) >= 4000
    assert tw.stats().transfers[-1:] == before[0]
    del results
    eventually(lambda: run(actors[1], lent_bytes) <= before[1])


def test_a_result_is_its_actors_own_even_on_the_root(actors):
    source = actors[0].copy.remote(lambda: kept.setdefault("weights", rows(0)))
    copies = collective.broadcast(source, actors)
    run(actors[0], lambda copy: copy.zero_().numel(), copies[0])
    assert torch.equal(run(actors[0], lambda: kept.pop("weights")), rows(0))


@pytest.mark.parametrize("how", ["copy", "lend"])
def test_a_reader_of_a_result_changes_nothing_for_the_next(actors, how):
    pair = actors[:2]
    inputs = [getattr(actor, how).remote(rows, rank) for rank, actor in enumerate(pair)]
    results = collective.reduce(inputs, pair)
    for _ in range(2):
        for actor, ref, expected in zip(pair, results, [rows(0) + rows(1), rows(1)], strict=True):
            assert run(actor, lambda got, want: got.sub_(want).eq(0).all().item(), ref, expected)
    assert torch.equal(get(inputs[1]), rows(1))


@pytest.mark.parametrize("odd", [0, 1])
def test_a_snapshot_or_a_result_is_read_where_it_lies_unless_it_is_misaligned(actors, odd):
    def make(rank):
        return [torch.ones(8 + odd, dtype=torch.uint8), rows(rank)]

    def local_gets():
        return getattr(tw.stats().paths.get("local"), "transfers", 0)

    pair = actors[:2]
    before = run(pair[0], local_gets)
    twice = collective.allreduce(collective.allreduce(returned(pair, make), pair), pair)
    assert torch.equal(get(twice[1])[1], 2 * (rows(0) + rows(1)))
    assert run(pair[0], local_gets) - before == odd


def test_broadcast_takes_any_value_from_an_outsider_the_driver_or_the_store(actors):
    def make():
        return {"step": 7, "layer": torch.nn.Linear(2, 2).requires_grad_(False), "rows": rows(0)}

    refs = [
        actors[2].copy.remote(make),
        actors[2].call.remote(make),
        ray.put(make(), _tensor_transport="tensorway"),
    ]
    for ref in refs:
        original = get(ref)
        for copy in get(collective.broadcast(ref, actors[:2])):
            assert copy["step"] == 7 and torch.equal(copy["rows"], rows(0))
            assert torch.equal(copy["layer"].weight, original["layer"].weight)
    assert get(collective.broadcast(ray.put("no tensor"), actors, root=2)) == ["no tensor"] * 3
    assert get(collective.scatter(ray.put(torch.arange(3)), actors)[2]).tolist() == [2]


def test_a_call_returns_before_its_inputs_exist_and_results_chain(actors, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    late = actors[1].copy.remote(lambda: (gate.read_bytes(), rows(1))[1])
    refs = [actors[0].copy.remote(rows, 0), late]
    refs = collective.allgather(collective.reducescatter(refs, actors[:2]), actors[:2])
    gate.write_bytes(b"")
    assert all(torch.equal(result, rows(0) + rows(1)) for result in get(refs))


def test_a_group_is_reused_and_replaced_once_it_has_failed(actors):
    assert_sums(actors)
    first = group_of(actors)
    assert_sums(actors[::-1])
    assert_sums(actors)
    assert first is not None and group_of(actors) == first
    with pytest.raises(tw.MismatchError, match="op=band means nothing for"):
        get(collective.allreduce(returned(actors, rows), actors, op="band")[0])
    assert_sums(actors)
    assert group_of(actors) not in (first, None)


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Async:
    def __init__(self):
        self.gate = asyncio.Event()

    @ray.method(tensor_transport="tensorway")
    async def copy(self, function, *args):
        await asyncio.sleep(random.random() / 100)
        return function(*args)

    @ray.method(tensor_transport="tensorway")
    async def once_opened(self):
        await self.gate.wait()
        return rows(0)

    async def open(self, *after):
        self.gate.set()


@pytest.mark.slow
def test_threads_over_overlapping_and_async_actors_do_not_deadlock(actors):
    everyone = [*actors[:2], Async.remote(), Async.remote()]
    start = threading.Barrier(4)

    def work(seed):
        chooser, calls = random.Random(seed), []
        start.wait(TIMEOUT)
        for step in range(8):
            members = chooser.sample(everyone, chooser.randint(2, 4)) if step % 2 else everyone[2:]
            refs = returned(members, lambda rank, n: torch.full((8,), n + rank), 100 * seed + step)
            total = sum(100 * seed + step + rank for rank in range(len(members)))
            calls.append((collective.allreduce(refs, members), total))
        return [[t.tolist() for t in get(refs)] == [[n] * 8] * len(refs) for refs, n in calls]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[True] * 8] * 4

    # The first call's input waits for the second call's result.
    pair = everyone[2:]
    first = collective.allreduce([pair[0].once_opened.remote(), *returned(pair, rows)[1:]], pair)
    pair[0].open.remote(collective.allreduce(returned(pair, rows), pair)[0])
    assert torch.equal(get(first[1]), rows(0) + rows(1))


def test_actors_on_two_hosts_take_part(actors, far_actor):
    assert_sums([actors[0], far_actor, actors[1]])
    copies = collective.broadcast(far_actor.copy.remote(rows, 3, 500_000), actors)
    assert all(torch.equal(copy, rows(3, 500_000)) for copy in get(copies))


def test_bad_arguments_are_refused_at_the_call(actors):
    refs, (a, b, c) = [ray.put(rows(0))] * 2, actors
    for kind, words, make in [
        (
            tw.ConfigError,
            "is not one of the actors",
            lambda: collective.gather(refs, [a, b], root=c),
        ),
        (tw.ConfigError, "root is 2", lambda: collective.reduce(refs, [a, b], root=2)),
        (tw.ConfigError, "root is -1", lambda: collective.broadcast(refs[0], [a, b], root=-1)),
        (tw.ConfigError, r"both actors\[0\] and", lambda: collective.allreduce(refs, [a, a])),
        (tw.ConfigError, "actors is empty", lambda: collective.broadcast(refs[0], [])),
        (tw.ConfigError, "refs has 2 entries", lambda: collective.alltoall(refs, actors)),
        (tw.ConfigError, "op is 'median'", lambda: collective.allreduce(refs, [a, b], op="median")),
        (TypeError, "must be an ObjectRef", lambda: collective.allgather([rows(0)], [a])),
        (TypeError, "must be an actor handle", lambda: collective.allgather(refs, refs)),
    ]:
        with pytest.raises(kind, match=words):
            make()


def test_an_actor_that_cannot_keep_a_result_is_refused_with_the_remedy(cluster):
    @ray.remote(num_cpus=0, resources={"never": 1})
    class Plain:
        pass

    with pytest.raises(tw.ConfigError, match="enable_tensor_transport=True"):
        collective.broadcast(ray.put(1), [Plain.remote()])


def test_a_failed_input_fails_every_rank_and_the_next_call_is_right(actors):
    def make(rank):
        return rows(rank) if rank != 1 else {}["the missing batch"]

    assert_sums(actors)
    group, failed = group_of(actors), collective.allreduce(returned(actors, make), actors)
    for actor, ref in zip(actors, failed, strict=True):
        with pytest.raises(KeyError, match="the missing batch"):
            get(ref)
        with pytest.raises(KeyError, match="the missing batch"):
            run(actor, len, ref)
    eventually(lambda: [run(actor, held) for actor in actors] == [(0, [])] * 3)
    assert_sums(actors)
    assert group_of(actors) == group


@pytest.mark.parametrize(
    ("kind", "make", "error", "words"),
    [
        ("allreduce", lambda r: {"w": torch.ones(2, 3).view(2 + r, -1)}, ValueError, r"\[3, 2\]"),
        ("allreduce", lambda r: {f"w{r}": rows(0)}, ValueError, r"has value\['w1'\]"),
        ("allreduce", lambda r: rows(0).to_sparse() if r else rows(0), TypeError, "sparse"),
        ("allreduce", lambda r: [rows(r), np.array([r], object)], TypeError, r"value\[1\] is not"),
        ("allreduce", lambda r: 0.5, TypeError, "holds no tensor"),
        ("scatter", lambda r: rows(r, 5), ValueError, "do not split 2 ways"),
        ("alltoall", lambda r: torch.tensor(1), ValueError, "do not split 2 ways"),
    ],
)
def test_values_that_do_not_fit_fail_every_rank_by_name(actors, kind, make, error, words):
    for ref in call(kind, returned(actors[:2], make), actors[:2], 0):
        with pytest.raises(error, match=words) as caught:
            get(ref)
        assert isinstance(caught.value, tw.Error)
    assert_sums(actors[:2])


def die_in(name):
    """Makes this actor exit once it reaches a method of `ActorGroup`."""
    from tensorway.ray._driver_ops.group import ActorGroup

    def die(*args):
        kept["leaving"].wait(TIMEOUT)
        os._exit(1)

    kept["leaving"] = threading.Event()
    setattr(ActorGroup, name, die)


@pytest.mark.slow
def test_a_dead_actor_is_named_and_a_restarted_one_joins_a_new_group(actors):
    victim = start_worker(max_restarts=2, max_task_retries=-1)
    members, name = [actors[0], victim], victim._actor_id.hex()
    for moment in ("__init__", "agree"):
        run(victim, die_in, moment)
        results = collective.allreduce([ray.put(rows(0))] * 2, members)
        # Ray's system thread is free while the actor waits for the collective.
        leave = victim.__ray_call__.options(concurrency_group="_ray_system", max_task_retries=0)
        waits = lambda _: any(t.name == "tensorway-collective" for t in threading.enumerate())  # noqa: E731
        eventually(lambda: get(leave.remote(waits)))  # noqa: B023
        leave.remote(lambda _: kept["leaving"].set())
        with pytest.raises(Exception, match=name):
            get(results[0])
        get(victim.call.options(max_task_retries=-1).remote(os.getpid))
    assert_sums(members)
    pid = run(victim, os.getpid)
    ray.kill(victim)
    eventually(lambda: has_ended(pid))
    with pytest.raises(ray.exceptions.RayError, match=name):
        get(collective.allreduce([ray.put(rows(0))] * 2, members)[0])
    eventually(lambda: run(actors[0], held) == (0, []))
    assert internal_kv._internal_kv_list("", namespace="tensorway") == []
