"""The backend "tensorway" of Ray's collective groups."""

import os
import signal

import numpy as np
import pytest
import ray
import ray.util.collective as col
import torch
from ray.experimental import internal_kv
from ray.experimental.collective import (
    create_collective_group,
    destroy_all_collective_groups,
    destroy_collective_group,
    get_collective_groups,
)
from ray.util.collective.types import ReduceOp

import tensorway as tw
from support.cluster import get, run, start_worker
from support.processes import eventually, has_ended


def keys():
    return internal_kv._internal_kv_list("", namespace="tensorway")


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    destroy_all_collective_groups()
    assert keys() == []


def start(actors, function, *args):
    return [actor.call.remote(function, rank, *args) for rank, actor in enumerate(actors)]


def total_of_ranks(rank, name):
    col.allreduce(total := np.array([rank + 1]), name)
    return total.item()


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_every_call_works_in_a_group_that_the_driver_makes(actors, make):
    def check(rank):
        def mine():
            return make([rank + 1.0, 10.0 * (rank + 1)])

        assert (col.get_rank("all"), col.get_collective_group_size("all")) == (rank, 3)
        for op, expected in zip(ReduceOp, [[6, 60], [6, 6000], [1, 10], [3, 30]], strict=True):
            col.allreduce(tensor := mine(), "all", op)
            assert tensor.tolist() == expected
        col.reduce(tensor := mine(), 1, "all", ReduceOp.MAX)
        assert tensor.tolist() == ([3, 30] if rank == 1 else mine().tolist())
        col.broadcast(tensor := mine(), 2, "all")
        assert tensor.tolist() == [3, 30]
        col.allgather(parts := [mine() for _ in range(3)], mine(), "all")
        assert [part.tolist() for part in parts] == [[1, 10], [2, 20], [3, 30]]
        col.reducescatter(tensor := mine(), parts, "all")
        assert tensor.tolist() == (3 * mine()).tolist()
        if rank == 0:
            col.send(mine(), 2, "all")
        elif rank == 2:
            col.recv(tensor, 0, "all")
            assert tensor.tolist() == [1, 10]
        col.barrier("all")

    group = create_collective_group(actors, backend="tensorway", name="all")
    assert get_collective_groups(actors[:2], backend="tensorway") == [group]
    assert keys() == []
    get(start(actors, check))
    destroy_collective_group(group)
    assert get_collective_groups(actors) == []
    assert not any(run(actor, col.is_group_initialized, "all") for actor in actors)


def test_a_group_spans_hosts_and_its_actors_still_pass_refs(actors, far_actor):
    def reduce(rank, tensor):
        col.allreduce(total := tensor * (rank + 1), "far")
        return total

    pair = [actors[0], far_actor]
    create_collective_group(pair, backend="tensorway", name="far")
    ref = actors[1].lend.remote(lambda: torch.arange(1 << 20))
    totals = [actor.lend.remote(reduce, rank, ref) for rank, actor in enumerate(pair)]
    assert all(torch.equal(total, 3 * torch.arange(1 << 20)) for total in get(totals))


def test_groups_overlap_and_leave_torchs_default_group_alone(actors, tmp_path):
    def check(rank):
        import torch.distributed as dist

        members = {"left": [0, 1], "right": [2, 1], "default": [0, 1, 2]}
        mine = {name: ranks for name, ranks in members.items() if rank in ranks}
        for name, ranks in mine.items():
            col.init_collective_group(len(ranks), ranks.index(rank), "tensorway", name)
        assert not dist.is_initialized()
        dist.init_process_group("tensorway", f"file://{tmp_path}/store", world_size=3, rank=rank)
        totals = [total_of_ranks(rank, name) for name in mine]
        for name in mine:
            col.destroy_collective_group(name)
        dist.all_reduce(count := torch.ones(1))
        dist.destroy_process_group()
        return [*totals, count.item()]

    assert get(start(actors, check)) == [[3, 6, 3], [3, 5, 6, 3], [5, 6, 3]]


@pytest.mark.slow
def test_a_declared_group_forms_on_first_use(actors):
    col.create_collective_group(actors, 3, [2, 0, 1], "tensorway", "declared")
    assert get(start(actors, total_of_ranks, "declared")) == [6] * 3
    assert [run(actor, col.get_rank, "declared") for actor in actors] == [2, 0, 1]
    for actor in actors:
        run(actor, col.destroy_collective_group, "declared")


def test_ranks_that_disagree_see_both_calls_and_the_name_can_be_used_again(actors):
    group = create_collective_group(actors[:2], backend="tensorway", name="again")
    for ref in start(actors[:2], lambda rank: col.allreduce(torch.zeros(5 + rank), "again")):
        with pytest.raises(tw.MismatchError) as caught:
            get(ref)
        assert isinstance(caught.value, RuntimeError) and caught.value.ranks == (0, 1)
        assert "5 x float32" in str(caught.value) and "6 x float32" in str(caught.value)
    destroy_collective_group(group)
    create_collective_group(actors[::-1], backend="tensorway", name="again")
    assert get(start(actors, total_of_ranks, "again")) == [6] * 3


def test_an_array_argument_is_written_unless_it_lies_in_the_shared_store(actors):
    def reduce(rank, array):
        col.allreduce(array, "arguments")
        return array.tolist()

    def allreduce(rank, array):
        col.allreduce(array if rank else array.copy(), "arguments")

    def message(rank, array):
        (col.recv if rank else col.send)(array, 1 - rank, "arguments")

    for call in allreduce, message:
        group = create_collective_group(actors[:2], backend="tensorway", name="arguments")
        assert get(start(actors[:2], reduce, np.ones(2))) == [[2, 2]] * 2
        stored = ray.put(np.ones(100_000))
        peer, refused = start(actors[:2], call, stored)
        with pytest.raises(RuntimeError, match=r"shared object store.*array\.copy\(\)"):
            get(refused)
        with pytest.raises((tw.MismatchError, tw.PeerLostError), match="rank 1"):
            get(peer)
        assert (get(stored) == 1).all()
        destroy_collective_group(group)


def test_two_groups_that_form_under_one_name_both_fail(actors):
    for ref in start(actors[:2], lambda _: col.init_collective_group(2, 0, "tensorway", "twice")):
        with pytest.raises(tw.MismatchError, match="need different names"):
            get(ref)


@pytest.fixture(scope="module")
def victim(cluster):
    """An actor that Ray starts again whenever it is killed."""
    victim = start_worker(max_restarts=-1, max_task_retries=-1)
    yield victim
    ray.kill(victim)


@pytest.mark.slow
def test_a_killed_rank_is_named_and_its_restarted_actor_can_join_again(actors, victim):
    def join(rank):
        col.init_collective_group(3, rank, "tensorway", "hurt")
        return os.getpid()

    members = [victim, *actors[:2]]
    run(victim, col.is_backend_available, "tensorway")  # Its start is not to count as forming.
    pid, *_ = get(start(members, join))
    waiting = start(actors[:2], total_of_ranks, "hurt")
    os.kill(pid, signal.SIGKILL)
    for ref in waiting:
        with pytest.raises(
            tw.PeerLostError, match=rf"rank 0 \(actor Worker, pid {pid} on "
        ) as caught:
            get(ref)
        assert caught.value.ranks == (0,)
    get(start(actors[:2], lambda _: col.destroy_collective_group("hurt")))
    assert run(victim, col.is_backend_available, "tensorway")
    create_collective_group(members, backend="tensorway", name="hurt")
    assert get(start(members, total_of_ranks, "hurt")) == [6] * 3


def test_a_group_that_fails_to_form_leaves_no_key_even_if_rank_0_dies(actors, victim):
    def join(rank, timeout):
        before = tw._runtime.process.node().timeout
        tw.configure(timeout=timeout)
        try:
            col.init_collective_group(2, rank, "tensorway", "never")
        finally:
            tw.configure(timeout=before)

    with pytest.raises(tw.DeadlineError, match="rank 1"):
        run(actors[0], join, 0, 0.2)
    assert keys() == []

    pid, joining = run(victim, os.getpid), victim.call.remote(join, 0, 100)
    eventually(keys, 100)
    ray.kill(victim)
    eventually(lambda: has_ended(pid))
    with pytest.raises(ray.exceptions.RayActorError):
        get(joining)
    with pytest.raises((tw.DeadlineError, tw.PeerLostError), match="rank 0"):
        run(actors[0], join, 1, 0.5)
