"""The backend "tensorway" of torch.distributed. No rank imports it if torch can find it."""

import os
import pickle
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tensorway as tw
from support import ROOT
from support.processes import eventually, kept
from support.ranks import free_address
from support.torch_versions import IS_OLD, all_gather_single, reduce_scatter_single

pytest_plugins = ["support.torch_ranks"]


def full(value, *shape):
    return torch.full(shape or (3,), float(value))


def test_objects_travel_through_every_object_collective(make_world):
    def check(rank):
        everyone = [{"rank": other, "data": "x" * 1000 * other} for other in range(3)]
        dist.all_gather_object(gathered := [None] * 3, everyone[rank])
        assert gathered == everyone
        dist.broadcast_object_list(shared := list(everyone) if rank == 1 else [None] * 3, src=1)
        assert shared == everyone
        dist.scatter_object_list(mine := [None], everyone if rank == 2 else None, src=2)
        assert mine == [everyone[rank]]
        dist.gather_object(everyone[rank], at_root := [None] * 3 if rank == 0 else None, 0)
        assert at_root == (everyone if rank == 0 else None)
        if rank == 0:
            dist.send_object_list(everyone, dst=2)
        elif rank == 2:
            assert dist.recv_object_list(received := [None] * 3, src=0) == 0
            assert received == everyone

    make_world(3)(check)


@pytest.mark.parametrize("is_async", [False, True])
def test_coalesced_calls_serve_tensors_of_many_shapes(make_world, is_async):
    def check(rank):
        def coalesced(call, *argument_lists):
            with dist._coalescing_manager(async_ops=is_async) as manager:
                for arguments in zip(*argument_lists, strict=True):
                    call(*arguments)
            manager.wait()

        def tensors(rank):
            return [torch.arange(6.0).view(2, 3) + rank, torch.arange(4.0) * rank, torch.empty(0)]

        def assert_equal(got, expected):
            assert [tensor.tolist() for tensor in got] == [tensor.tolist() for tensor in expected]

        sums = [a + b for a, b in zip(tensors(0), tensors(1), strict=True)]
        coalesced(dist.all_reduce, mine := tensors(rank))
        assert_equal(mine, sums)
        joined = [torch.cat(pair) for pair in zip(tensors(0), tensors(1), strict=True)]
        coalesced(all_gather_single, outs := list(map(torch.zeros_like, joined)), tensors(rank))
        assert_equal(outs, joined)
        halves = [total.tensor_split(2)[rank] for total in sums]
        outs = list(map(torch.zeros_like, halves))
        coalesced(reduce_scatter_single, outs, tensors(rank))
        assert_equal(outs, halves)
        lists = [list(map(torch.zeros_like, sums)) for _ in range(2)]
        if future := dist.all_gather_coalesced(lists, tensors(rank), async_op=is_async):
            future.wait()
        assert_equal(lists[0] + lists[1], tensors(0) + tensors(1))

    make_world(2)(check)


@pytest.mark.parametrize("is_async", [False, True])
def test_parts_may_be_uneven_strided_or_need_gradients(make_world, is_async):
    def check(rank):
        def run(call, *args, **kwargs):
            if work := call(*args, **kwargs, async_op=is_async):
                work.wait()

        run(dist.all_gather, outs := [torch.zeros(n) for n in range(3)], full(rank, rank))
        assert [out.tolist() for out in outs] == [[], [1], [2, 2]]
        parts = [full(rank + n, n) for n in range(3)]
        run(dist.reduce_scatter, out := torch.zeros(rank), parts)
        assert out.tolist() == [3 + 3 * rank] * rank
        assert [part.tolist() for part in parts] == [[rank + n] * n for n in range(3)]
        grid = full(rank, 2, 4).requires_grad_()
        run(dist.all_reduce, grid[:, ::2])
        assert grid.tolist() == [[3, rank, 3, rank]] * 2
        if torch.__version__ >= "2.14":
            run(dist.gather_single, full(rank, 1), out := full(9), dst=1)
            assert out.tolist() == ([0, 1, 2] if rank == 1 else [9, 9, 9])

    make_world(3)(check)


def test_sparse_tensors_are_summed(make_world):
    def check(rank):
        def sparse(rank):
            rows = torch.tensor([[4, 1, 4, 0][: 2 * rank]], dtype=torch.int64)
            values = full(rank, 2 * rank, 2)
            return torch.sparse_coo_tensor(rows, values, (5, 2), check_invariants=True)

        (result,) = dist.all_reduce(mine := sparse(rank), async_op=True).get_future().wait()
        expected = sum(sparse(other).to_dense() for other in range(3))
        assert torch.equal(mine.to_dense(), expected) and torch.equal(result.to_dense(), expected)

    make_world(3)(check)


def test_messages_go_by_tag_in_batches_and_from_any_source(make_world):
    def check(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        small, large = torch.zeros(3), torch.zeros(1 << 20)
        batch = [
            dist.P2POp(dist.isend, full(rank, 1 << 20), after, tag=1),
            dist.P2POp(dist.isend, full(-rank), after, tag=2),
            dist.P2POp(dist.irecv, small, before, tag=2),
            dist.P2POp(dist.irecv, large, before, tag=1),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert (small == -before).all() and (large == before).all()
        if rank:
            return dist.send(full(rank), 0)
        return {dist.recv(small): small[0].item() for _ in range(2)}

    assert make_world(3)(check)[0] == {1: 1, 2: 2}


def test_work_is_pending_until_the_other_rank_comes_and_a_short_wait_does_not_end_it(make_world):
    def start():
        kept["work"] = work = dist.all_reduce(full(1), async_op=True)
        kept["doubled"] = work.get_future().then(lambda done: done.value()[0] * 2)
        with pytest.raises(tw.DeadlineError):
            work.wait(timedelta(milliseconds=20))
        return work.is_completed(), kept["doubled"].done()

    def finish():
        doubled = kept["doubled"].wait()
        return kept["work"].is_completed(), kept["work"].result()[0].tolist(), doubled.tolist()

    first, second = make_world(2).processes
    assert first(start) == (False, False)
    second(lambda: dist.all_reduce(full(2)))
    assert first(finish) == (True, [3] * 3, [6] * 3)


def test_a_callback_may_wait_for_another_collective_while_a_receive_is_pending(make_world):
    def check(rank):
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        message = dist.irecv(torch.zeros(3), 1 - rank).get_future()
        total = dist.all_reduce(full(1), async_op=True).get_future().then(again).wait()
        dist.send(total + rank, 1 - rank)
        return message.wait()[0].tolist()

    assert make_world(2)(check) == [[5] * 3, [4] * 3]


def test_subgroups_overlap_split_and_live_beside_gloo(make_world):
    def check(rank):
        lists = [[0, 1, 2], [1, 3], [2]]
        groups = [*map(dist.new_group, lists), dist.new_group([0, 3], backend="gloo")]
        if IS_OLD:  # It splits only a group that is bound to a device.
            dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        groups.append(dist.split_group(split_ranks=[[0, 2], [1, 3]]))
        totals = []
        for group in groups:
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(total := torch.tensor(10**rank), group=group)
                totals.append(total.item())
        return totals

    expected = [[111, 1001, 101], [111, 1010, 1010], [111, 100, 101], [1010, 1001, 1010]]
    assert make_world(4)(check) == expected


def test_it_serves_the_cpu_beside_another_devices_backend(make_world, spawn):
    def check(rank):
        dist.all_reduce(total := full(rank + 1))
        dist.barrier()
        backend_of = dist.group.WORLD._get_backend
        return total.tolist(), [backend_of(torch.device(kind)).name() for kind in ("cpu", "cuda")]

    if IS_OLD:
        for backends in "cpu:tensorway,cuda:gloo", "cpu:gloo,cuda:tensorway":
            with pytest.raises(tw.ConfigError, match=rf"'{backends}' .* need torch 2\.16"):
                make_world(0, backends, others=[spawn(), spawn()])
        return
    world = make_world(2, "cpu:tensorway,cuda:gloo")
    assert world(check) == [([3] * 3, ["tensorway", "gloo"])] * 2


def test_a_groups_own_methods_take_their_short_forms(make_world):
    def check(rank):
        group, limit, top = dist.group.WORLD, timedelta(seconds=60), dist.ReduceOp.MAX
        outs = [full(rank + 1, 1) for _ in range(8)]
        gathered, at_root = [full(0, 1), full(0, 1)], [full(0, 1), full(0, 1)] * rank
        parts = [full(rank + 3, 1), full(rank + 5, 1)]
        works = [
            group.allreduce(outs[0]),
            group.allreduce(outs[1], top),
            group.allreduce([outs[2]], op=dist.ReduceOp.MIN, timeout=limit),
            group.broadcast(outs[3], 1),
            group.reduce(outs[4], root=1, op=dist.ReduceOp.SUM),
            group.scatter(outs[5], parts * rank, 1),
            group.reduce_scatter(outs[6], parts, top),
            group.allgather(gathered, outs[7]),
            group.gather(at_root, outs[7], 1),
            group.barrier(timeout=limit),
            group.barrier(),
        ]
        for work in works:
            work.wait()
        assert group._get_backend(torch.device("cpu")).name() == "tensorway"
        return torch.cat(outs[:7] + gathered + at_root).tolist()

    expected = [[3, 2, 1, 2, 1, 4, 4, 1, 2], [3, 2, 1, 2, 3, 6, 6, 1, 2, 1, 2]]
    assert make_world(2)(check) == expected


def test_functional_collectives_and_dtensors_work_on_a_mesh(make_world):
    def check(rank):
        import torch.distributed._functional_collectives as functional
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        row, column, mine = mesh["tp"], mesh["dp"], full(rank, 2)
        first = rank - rank % 2
        assert functional.all_reduce(mine, "sum", row).tolist() == [2 * first + 1] * 2
        gathered = functional.all_gather_tensor(mine, 0, column)
        assert gathered.tolist() == [rank % 2] * 2 + [rank % 2 + 2] * 2
        assert functional.reduce_scatter_tensor(mine, "avg", 0, row).tolist() == [first + 0.5]
        assert functional.all_to_all_single(mine, None, None, row).tolist() == [first, first + 1]
        mixed = functional.all_reduce_coalesced([mine, mine.long()], "max", column)
        assert [tensor.tolist() for tensor in mixed] == [[rank % 2 + 2] * 2] * 2

        whole = torch.arange(35.0).view(5, 7)
        left = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        right = distribute_tensor(whole.T, mesh, [Replicate(), Shard(0)])
        assert torch.equal((left @ right).full_tensor(), whole @ whole.T)

    make_world(4)(check)


@pytest.mark.slow
def test_the_example_trains_as_on_gloo_with_ddp_and_fsdp2_under_torchrun(sealed):
    host, port = free_address().split(":")
    example = ROOT / "examples" / "train.py"
    options = ["--nproc-per-node=2", f"--master-addr={host}", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, example]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [line.split() for line in output[output.index("step") :].splitlines()]
    curves = {name: list(map(float, values)) for name, *values in zip(*rows, strict=True)}
    for method in "ddp", "fsdp2":
        ours = curves[f"{method}/tensorway"]
        assert ours == curves[f"{method}/gloo"]
        assert len(ours) == 30 and ours[-1] < ours[0] / 4


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_ranks_that_disagree_see_both_calls_and_can_start_again(make_world, how):
    is_plain = IS_OLD and how == "future"

    def disagree(rank):
        with pytest.raises(RuntimeError if is_plain else tw.MismatchError) as caught:
            work = dist.all_reduce(torch.zeros(5 + rank), async_op=how != "blocking")
            (work.get_future() if how == "future" else work).wait()
        if is_plain:
            return str(caught.value)
        assert isinstance(caught.value, dist.DistBackendError)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, tw.MismatchError) and isinstance(copy, RuntimeError)
        assert not isinstance(copy, dist.DistBackendError)
        return str(caught.value)

    def agree(rank):
        dist.all_reduce(total := full(1))
        return total.tolist()

    for message in make_world(2)(disagree):
        assert "5 x float32" in message and "6 x float32" in message
    assert make_world(2)(agree) == [[2] * 3] * 2


def test_work_says_whether_it_has_succeeded_and_why_not(make_world):
    def check(rank):
        gloo = dist.new_group(backend="gloo")
        works = [dist.all_reduce(full(1), group=group, async_op=True) for group in (gloo, None)]
        works.append(dist.all_reduce(torch.zeros(5 + rank), async_op=True))
        eventually(lambda: all(work.is_completed() for work in works))
        assert [work.is_success() for work in works] == [True, True, False]
        assert works[1].exception() is None
        assert IS_OLD or works[0].exception() is None  # An older Gloo cannot answer.
        assert isinstance(works[2].exception(), tw.MismatchError)
        assert isinstance(works[2].exception(), RuntimeError)

    make_world(2)(check)


def test_a_receive_may_stay_posted_for_longer_than_the_timeout(make_world):
    def check(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        listening = dist.irecv(stop := full(0), 1 - rank)
        with pytest.raises(tw.DeadlineError, match="tag=1"):
            dist.recv(full(0), 1 - rank, tag=1)
        assert listening.is_success() and not listening.is_completed()
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        dist.barrier()
        dist.send(full(1), 1 - rank)
        dist.barrier()
        eventually(listening.is_completed)
        return listening.wait(), stop.tolist()

    assert make_world(2)(check) == [(True, [1] * 3)] * 2


def test_what_the_backend_cannot_do_is_refused_and_harms_nothing(make_world):
    def check(rank):
        with pytest.raises(tw.ConfigError, match="PREMUL_SUM"):
            dist.all_reduce(full(1), dist._make_nccl_premul_sum(2.0))
        with pytest.raises(tw.MismatchError):
            all_gather_single(torch.zeros(5), full(1))
        with pytest.raises(tw.Error, match="dense"):
            dist.all_reduce(full(1).to_sparse(), dist.ReduceOp.MAX)
        dist.all_reduce(total := full(1))
        return total.tolist()

    assert make_world(2)(check) == [[2] * 3] * 2


def test_tensors_whose_bytes_are_not_their_values_are_read_rightly_or_refused():
    freed, out = full(1), full(9)
    freed.untyped_storage().resize_(4)
    with tw.Group(0, 1, "localhost:1") as group:
        for tensor in torch._neg_view(full(2)), torch._efficientzerotensor(3):
            group.allgather(out, tensor)
            assert out.tolist() == tensor.clone().tolist()
        for tensor in freed, torch._neg_view(full(2)), full(1).to("meta"), full(1).to_sparse():
            with pytest.raises(TypeError, match=r"freed|lazy|dense"):
                group.allreduce(tensor)


def test_a_tensor_is_read_where_its_elements_are_whatever_its_shape_and_type():
    with tw.Group(0, 1, "localhost:1") as group:
        for dtype in torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int32:
            whole = torch.arange(24).to(dtype).view(2, 3, 4)
            views = whole, whole[1], whole[1, 2, 3], whole[:, 1], whole[1:, :1], whole.mT, whole[:0]
            for view in *views, whole[0, 0].expand(2, 4):
                group.allgather(out := torch.zeros(view.shape, dtype=dtype), view)
                assert torch.equal(out, view)
        with pytest.raises(tw.MismatchError, match="bfloat16"):
            group.allgather(full(1).bfloat16(), full(1).half())


def test_a_killed_rank_is_named_by_calls_futures_and_ddp(make_world, spawn):
    def train(rank):
        groups = [dist.new_group() for _ in range(3)]
        kept["model"] = model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        if rank == 2:
            return
        kept["calls"] = [
            model(full(1)).sum().backward,
            dist.all_reduce(full(1), group=groups[0], async_op=True).get_future().wait,
            dist.irecv(full(0), 2, groups[1]).wait,
            lambda: dist.barrier(groups[2]),
        ]

    def messages():
        found = []
        for call in kept.pop("calls"):
            with pytest.raises(RuntimeError) as caught:
                call()
            found.append(str(caught.value))
        return found

    world = make_world(2, others=[victim := spawn()])
    world(train)
    victim.kill()
    for survivor in world.processes[:2]:
        for message in survivor(messages):
            assert "rank 2" in message and f"pid {victim.pid}" in message
    make_world(2)(lambda rank: dist.barrier())


@pytest.mark.parametrize("how", ["monitored_barrier", "set_timeout"])
def test_a_timeout_names_the_missing_ranks(make_world, how):
    def monitored_barrier(**options):
        # An older torch's function takes only Gloo.
        (dist.group.WORLD if IS_OLD else dist).monitored_barrier(**options)

    def wait_alone():
        with pytest.raises(tw.DeadlineError) as caught:
            if how == "monitored_barrier":
                monitored_barrier(timeout=timedelta(seconds=0.2), wait_all_ranks=True)
            else:
                dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
                dist.all_reduce(full(1))
        return str(caught.value)

    world = make_world(3, timeout=3600)
    world(lambda rank: monitored_barrier())
    message = world.processes[0](wait_alone)
    assert "rank 1" in message and "rank 2" in message


def test_abort_ends_the_other_ranks_calls(make_world):
    first, second = make_world(2).processes
    first.start(lambda: dist.all_reduce(full(1)))
    second(lambda: dist.distributed_c10d._abort_process_group())
    with pytest.raises(tw.PeerLostError, match=r"rank 1 .*aborted"):
        first.result()


def test_ctrl_c_ends_a_call(make_world):
    def wait_alone():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            dist.all_reduce(full(1))

    make_world(2, timeout=3600).processes[0](wait_alone)


def test_destroying_a_group_finishes_its_collectives_and_frees_its_descriptors(make_world):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def once(rank):
        group = dist.new_group()
        total = full(1, 1 << 20)
        dist.all_reduce(total, group=group, async_op=True)
        dist.destroy_process_group(group)
        assert (total == 2).all()

    def check(rank):
        once(rank)
        dist.barrier()
        before = descriptors()
        for _ in range(10):
            once(rank)
        eventually(lambda: descriptors() <= before)

    make_world(2)(check)


def test_a_process_exits_cleanly_with_futures_just_done_or_still_pending(make_world, spawn):
    def finish(rank):
        if rank == 1:
            kept["pending"] = dist.irecv(full(0), 0).get_future()
        dist.all_reduce(full(1, 1 << 20), async_op=True).get_future().wait()

    make_world(1, others=[leaving := spawn()])(finish)
    leaving.popen.stdin.close()
    assert leaving.popen.wait() == 0


def test_an_older_torch_is_refused_with_the_oldest_that_works(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0+cpu")
    monkeypatch.delitem(sys.modules, "tensorway.torch", raising=False)
    with pytest.raises(tw.ConfigError, match=r"needs torch 2\.11 or later, and this is 2\.10"):
        import tensorway.torch  # noqa: F401
