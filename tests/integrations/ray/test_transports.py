"""The transports "tensorway", "tensorway_copy" and "tensorway_lend" in unmodified Ray."""

import os
import signal
import time
import weakref

import numpy as np
import pytest
import ray
import torch
from ray.experimental import RDTManager, set_target_for_ref, wait_tensor_freed

import tensorway as tw
from support.cluster import POOL_LIMIT, TIMEOUT, get, run, start_worker
from support.processes import eventually, has_ended, is_stopped, kept
from support.samples import MIB, noise

pytestmark = pytest.mark.usefixtures("cluster")
both_transports = pytest.mark.parametrize("how", ["lend", "copy"])


def tensor(seed, nbytes=MIB):
    return torch.from_numpy(noise(seed, nbytes)).clone()


def is_tensor(received, seed, nbytes=MIB):
    return torch.equal(received, tensor(seed, nbytes))


def last_transfer():
    return tw.stats().transfers[-1]


def holds(ref_id):
    return any(ref_id in (live.label or "") for live in tw.stats().refs)


@both_transports
@pytest.mark.parametrize("nbytes", [0, 1024, 40 * MIB])
def test_an_argument_arrives_exactly_over_shared_memory(actors, how, nbytes):
    def receive(received):
        assert is_tensor(received, 1, nbytes)
        received.add_(1)
        return last_transfer()

    ref = getattr(actors[0], how).remote(tensor, 1, nbytes)
    for reader in actors[1], actors[2], actors[1]:
        transfer = run(reader, receive, ref)
        assert (transfer.path, transfer.nbytes, transfer.fallback) == ("shm", nbytes, None)


@both_transports
def test_the_driver_and_a_borrower_can_get_a_result(actors, how):
    ref = getattr(actors[0], how).remote(lambda: {"step": 7, "weights": [tensor(2), tensor(3)]})
    value = get(ref)
    assert value["step"] == 7 and all(map(is_tensor, value["weights"], [2, 3]))
    assert run(actors[1], lambda refs: is_tensor(ray.get(refs[0])["weights"][1], 3), [ref])


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_default_transport_maps_and_its_result_outlives_the_ref(actors, is_async):
    class Plain:
        def make(self):
            return tensor(4, 4 * MIB)

    class Async:
        async def make(self):
            return tensor(4, 4 * MIB)

    options = {"num_cpus": 0, "resources": {"host1": 0.001}, "enable_tensor_transport": True}
    source, results = ray.remote(**options)(Async if is_async else Plain).remote(), []
    for transport, mapped in ("tensorway", 4 * MIB), ("tensorway_copy", 0), ("tensorway_lend", 0):
        results.append(get(source.make.options(tensor_transport=transport).remote()))
        assert (last_transfer().mapped, last_transfer().fallback) == (mapped, None)
    ray.kill(source)
    assert all(is_tensor(result, 4, 4 * MIB) for result in results)


def test_a_result_needs_no_tensor(actors):
    assert run(actors[1], lambda text: text * 2, actors[0].lend.remote(str, 7)) == "77"


@pytest.mark.parametrize("transport", ["tensorway", "tensorway_copy", "tensorway_lend"])
def test_ray_put_works_in_an_actor_and_on_the_driver(actors, transport):
    def put(seed):
        return ray.put(tensor(seed), _tensor_transport=transport)

    theirs = run(actors[0], put, 4)
    assert is_tensor(get(theirs), 4) and run(actors[1], is_tensor, theirs, 4)
    ours = put(5)
    name = ours.hex()
    assert run(actors[1], is_tensor, ours, 5) and holds(name)
    del ours
    eventually(lambda: not holds(name))


def test_a_batch_is_one_request_to_each_source(actors):
    refs = [actors[seed % 2].lend.remote(tensor, seed, 100_000) for seed in range(20)]
    assert all(is_tensor(value, seed, 100_000) for seed, value in enumerate(get(refs)))
    first, second = tw.stats().transfers[-2:]
    assert (first.values, second.values) == (10, 10) and first.peer != second.peer


def test_a_result_lands_in_its_target(actors):
    aimed = actors[0].lend.remote(lambda: [tensor(6), tensor(7, 999)])
    free = actors[0].lend.remote(tensor, 8)
    targets = [tensor(0), tensor(0, 999)]
    set_target_for_ref(aimed, targets)
    received, other = get([aimed, free])
    assert received[0] is targets[0] and received[1] is targets[1]
    assert is_tensor(targets[0], 6) and is_tensor(targets[1], 7, 999) and is_tensor(other, 8)


def test_a_ray_get_that_has_failed_is_not_carried_out_by_the_next(actors):
    first, unfit, other = (actors[0].lend.remote(tensor, seed) for seed in (21, 22, 23))
    targets = [tensor(0)], [tensor(0, 5)]
    set_target_for_ref(first, targets[0])
    set_target_for_ref(unfit, targets[1])
    with pytest.raises(Exception, match=r"(?i)shape") as raised:
        get([first, unfit])
    assert is_tensor(get(other), 23) and raised.tb
    assert last_transfer().values == 1 and is_tensor(targets[0][0], 0)


@both_transports
def test_rays_reference_count_releases_the_value(actors, how):
    ref = getattr(actors[0], how).remote(tensor, 9)
    name = ref.hex()
    assert run(actors[1], is_tensor, ref, 9) and run(actors[0], holds, name)
    del ref
    eventually(lambda: not run(actors[0], holds, name))


def test_a_result_whose_reply_overtakes_its_caller_is_released(actors, monkeypatch):
    def note_late(manager, ref, *rest):
        ray.wait([ref], timeout=TIMEOUT)
        note(manager, ref, *rest)

    note = RDTManager.add_rdt_ref
    monkeypatch.setattr(RDTManager, "add_rdt_ref", note_late)
    ref = actors[0].copy.remote(tensor, 1, 100)
    ref_id = ref.hex()
    assert is_tensor(get(ref), 1, 100) and run(actors[0], holds, ref_id)
    del ref
    eventually(lambda: not run(actors[0], holds, ref_id))


def test_wait_tensor_freed_waits_for_lent_memory_under_any_name_and_not_for_a_snapshot(actors):
    def make():
        kept["model"], kept["rows"] = torch.nn.Linear(2, 2), torch.ones(2, 4)
        return kept["model"].state_dict(), kept["rows"][0]

    def are_freed(timeout=0):
        def is_freed(tensor):
            try:
                wait_tensor_freed(tensor, timeout)
            except TimeoutError:
                return False
            return True

        return list(map(is_freed, [kept["model"].weight, kept["rows"], kept["rows"][1]]))

    ref = actors[0].copy.remote(make)
    assert run(actors[0], are_freed) == [True, True, True]
    ref = actors[0].lend.remote(make)
    assert run(actors[0], are_freed) == [False, False, True]
    del ref
    assert run(actors[0], are_freed, 60) == [True, True, True]


def test_a_write_to_a_lent_result_fails_its_reader(actors):
    ref = actors[0].lend.remote(lambda: kept.setdefault("lent", tensor(24)))
    run(actors[0], lambda: kept.pop("lent").add_(1).numel())
    with pytest.raises(tw.ReleasedError):
        get(ref)


def test_ray_counts_a_tw_ref_within_a_direct_result(actors):
    ref = actors[0].copy.remote(lambda: (tensor(25), tw.put(tensor(26), label="within")))
    assert run(actors[1], lambda pair: is_tensor(tw.get(pair[1]), 26), ref)
    del ref
    eventually(lambda: not run(actors[0], holds, "within"))


def test_a_snapshot_does_not_keep_the_original_alive(actors):
    def make():
        made = tensor(10)
        kept["weak"] = weakref.ref(made)
        return made

    ref = actors[0].copy.remote(make)
    assert run(actors[0], lambda: kept.pop("weak")() is None)
    assert run(actors[1], is_tensor, ref, 10)


@both_transports
def test_awkward_tensors_arrive_as_they_are_and_tied_ones_cross_once(actors, how):
    def make():
        grid = torch.arange(60_000.0).reshape(200, 300)
        return {
            "tied": (grid, grid.detach()),
            "strided": grid[::2, 5::3].t(),
            "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
            "grad": torch.ones(3, requires_grad=True),
            "parameter": torch.nn.Parameter(torch.ones(2)),
            "sparse": torch.eye(3).to_sparse(),
            "jagged": torch.nested.nested_tensor([grid[0], grid[1, :7]], layout=torch.jagged),
            "array": np.arange(4),
        }

    def receive(received):
        sent = make()
        for name in "strided", "scalar", "grad", "parameter", "sparse":
            for field in "__class__", "dtype", "layout", "requires_grad":
                assert getattr(received[name], field) == getattr(sent[name], field), (name, field)
            assert torch.equal(received[name].to_dense(), sent[name].to_dense()), name
        assert torch.equal(received["jagged"].unbind()[1], sent["tied"][0][1, :7])
        assert received["array"].tolist() == [0, 1, 2, 3]
        received["tied"][0].add_(1)
        assert torch.equal(received["tied"][1], sent["tied"][0] + 1)
        return last_transfer().nbytes

    assert run(actors[1], receive, getattr(actors[0], how).remote(make)) < 2 * 60_000 * 4


@both_transports
def test_what_cannot_be_sent_fails_its_readers_and_not_its_actor(actors, how):
    def freed():
        kept["tensor"] = tensor(0)
        kept["tensor"].untyped_storage().resize_(0)
        return kept["tensor"]

    ref = getattr(actors[0], how).remote(freed)
    with pytest.raises(Exception, match="storage that has been freed"):
        get(ref)
    with pytest.raises(Exception, match="storage that has been freed"):
        run(actors[1], len, ref)
    run(actors[0], lambda: wait_tensor_freed(kept["tensor"], 0))
    assert run(actors[1], is_tensor, actors[0].lend.remote(tensor, 11), 11)


def test_a_tw_ref_is_an_ordinary_value_to_ray(actors):
    @ray.remote(num_cpus=0)
    def plain_task(*, weights):
        return int(tw.get(weights, done=True).sum())

    ref = actors[0].call.remote(lambda: tw.put(np.ones(MIB, np.uint8), copy=False, readers=1))
    assert get(plain_task.remote(weights=ref)) == MIB
    get(ref).wait()


def test_a_value_may_hold_a_class_that_only_the_driver_defines(actors):
    class Local:
        weights = None

    value = Local()
    value.weights = tensor(12)
    with tw.put(value) as ref:
        assert run(actors[0], lambda: is_tensor(tw.get(ref).weights, 12))


def test_an_async_actor_sends_and_receives(actors):
    @ray.remote(num_cpus=0)
    class Server:
        @ray.method(tensor_transport="tensorway")
        async def double(self, received):
            return torch.cat([received, received])

        async def fetch(self, ref):
            return is_tensor(await tw.get_async(ref), 14)

    server = Server.remote()
    refs = [server.double.remote(actors[0].lend.remote(tensor, seed)) for seed in range(4)]
    for seed, ref in enumerate(refs):
        assert run(actors[1], lambda both, seed=seed: is_tensor(both[MIB:], seed), ref)
    with tw.put(tensor(14)) as ref:
        assert get(server.fetch.remote(ref))


@pytest.mark.slow
def test_a_dead_source_kills_no_bystander_and_works_again_once_restarted(actors):
    source = start_worker(max_restarts=1)
    pid, ref = run(source, os.getpid), source.lend.remote(tensor, 15)
    assert run(actors[0], is_tensor, ref, 15)
    readers = [run(actor, os.getpid) for actor in actors]

    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    started = time.monotonic()
    with pytest.raises(tw.PeerLostError, match=f"pid {pid}"):
        get(ref)
    assert time.monotonic() - started < 2
    with pytest.raises(ray.exceptions.RayTaskError, match="PeerLostError"):
        run(actors[1], len, ref)
    assert [run(actor, os.getpid) for actor in actors] == readers

    assert get(source.call.options(max_task_retries=-1).remote(os.getpid)) != pid
    assert run(source, is_tensor, actors[0].lend.remote(tensor, 16), 16)
    assert run(actors[1], is_tensor, source.lend.remote(tensor, 17), 17)


def test_a_frozen_source_is_a_timeout_of_ray_get(actors):
    pid, ref = run(actors[2], os.getpid), actors[2].lend.remote(tensor, 18)
    assert is_tensor(get(ref), 18)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: is_stopped(pid))
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.3)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert is_tensor(get(ref), 18)


def test_workers_have_the_drivers_settings_and_the_users_own_hook(actors):
    assert run(actors[0], lambda: tw.stats().pool.limit) == POOL_LIMIT
    assert run(actors[0], os.getenv, "USERS_HOOK_RAN") == "yes"


@both_transports
def test_tensors_cross_between_nodes_over_tcp(actors, far_actor, how):
    def receive(received, seed):
        assert is_tensor(received[0], seed, 24 * MIB) and is_tensor(received[1], seed, 77)
        return last_transfer().path

    def make(seed):
        return tensor(seed, 24 * MIB), tensor(seed, 77)

    assert run(far_actor, receive, getattr(actors[0], how).remote(make, 19), 19) == "tcp"
    ref = getattr(far_actor, how).remote(make, 20)
    assert run(actors[0], receive, ref, 20) == receive(get(ref), 20) == "tcp"


def test_a_container_of_nothing_but_tensors_keeps_its_type_attributes_and_ties(actors):
    def make(kind):
        state = torch.nn.Linear(2, 3).state_dict()
        state["weight"].fill_(1), state["bias"].fill_(2)
        if kind == "tensor in an attribute":
            state.scale = torch.full((1,), 3.0)
        return {
            "list": list(state.values()),
            "same twice": [state["bias"]] * 2,
            "dict": dict(state),
            "tensor as a key": {state["bias"]: state["weight"]},
        }.get(kind, state)

    def same(got, kind):
        sent = make(kind)
        assert (type(got), repr(got)) == (type(sent), repr(sent))
        assert repr(getattr(got, "__dict__", None)) == repr(getattr(sent, "__dict__", None))
        return kind != "same twice" or got[0] is got[1]

    for kind in "list", "same twice", "dict", "tensor as a key", "state", "tensor in an attribute":
        assert run(actors[1], same, actors[0].copy.remote(make, kind), kind)
