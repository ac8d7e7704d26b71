"""A direct ref gives every kind of reader its own copy of what was returned."""

import asyncio
import contextlib
import os
import random
import signal
import weakref

import numpy as np
import pytest
import ray
import torch
from ray.experimental import set_target_for_ref

import tensorway as tw
from support.cluster import TIMEOUT, get, run, start_worker
from support.processes import eventually, has_ended, is_stopped, kept
from tensorway._compat.ray import hooks, rdt

pytestmark = pytest.mark.usefixtures("cluster")

LARGE = 1 << 19
"""Enough elements to be fetched ahead of a task."""


def values(seed, count=LARGE):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed))


def check_and_spoil(received, seed, count=LARGE):
    """The write must not reach any later reader."""
    is_right = torch.equal(received, values(seed, count))
    received.detach().fill_(-1)
    return is_right


def fused_step(tensor):
    """The kernel of `SGD(fused=True)`, whose class would take seconds to import its compiler."""
    off = dict.fromkeys(["nesterov", "maximize", "is_first_step"], False)
    rates = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0}
    torch._fused_sgd_([tensor], [torch.ones_like(tensor)], [], **rates, **off)


# Each is given the tensor before it is returned, and gives the write to make afterwards.
WRITES = {
    "torch": lambda tensor: lambda: tensor.add_(1),
    "numpy": lambda tensor: lambda view=tensor.numpy(): view.fill(7),  # noqa: B008
    "dlpack": lambda tensor: lambda view=np.from_dlpack(tensor): view.fill(7),  # noqa: B008
    "fused optimizer": lambda tensor: lambda: fused_step(tensor),
    "resize": lambda tensor: lambda: tensor.resize_(2 * len(tensor)).zero_(),
    "freed storage": lambda tensor: lambda: tensor.untyped_storage().resize_(0),
}


def make(seed, count, route):
    tensor = values(seed, count)
    kept["write"] = WRITES[route](tensor)
    return tensor


def write():
    kept.pop("write")()


@ray.remote(num_cpus=0)
def plain_task(function, *args, **kwargs):
    return function(*args, **kwargs)


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Async:
    async def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    async def read(self, refs, *args):
        return check_and_spoil(await refs[0], *args)

    @ray.method(tensor_transport="tensorway")
    async def declared(self, *args):
        return self.undeclared(*args)

    def undeclared(self, *args):
        asyncio.get_running_loop().call_soon(write)
        return make(*args)


class Plain:
    def __init__(self, first=None):
        self.first = first

    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def others(cluster):
    """An async actor, a threaded one, and one whose class has no flag for a transport."""
    first = ray.put(values(0), _tensor_transport="tensorway")
    started = (
        Async.remote(),
        ray.remote(num_cpus=0, max_concurrency=2, enable_tensor_transport=True)(Plain).remote(),
        ray.remote(num_cpus=0)(Plain).remote(first=first),
    )
    yield started
    for actor in started:
        ray.kill(actor)


@pytest.mark.slow
def test_every_reader_gets_the_bytes_that_were_put_whatever_is_written_afterwards(actors, others):
    async_actor, threaded, unflagged = others

    def put(transport, *recipe):
        return ray.put(make(*recipe), _tensor_transport=transport)

    def borrow(refs, *what, **options):
        return check_and_spoil(ray.get(refs[0], **options), *what)

    def argument_of(actor):
        return lambda ref, *what: run(actor, check_and_spoil, ref, *what)

    readers = {
        "driver": lambda ref, *what: check_and_spoil(get(ref), *what),
        "twice in a get": lambda ref, *what: all(check_and_spoil(t, *what) for t in get([ref] * 2)),
        "object store": lambda ref, *what: borrow([ref], *what, _use_object_store=True),
        "future": lambda ref, *what: check_and_spoil(ref.future().result(TIMEOUT), *what),
        "await": lambda ref, *what: get(async_actor.read.remote([ref], *what)),
        "nested": lambda ref, *what: run(actors[0], borrow, [ref], *what),
        "plain task": lambda ref, *what: get(plain_task.remote(check_and_spoil, ref, *what)),
        "keyword": lambda ref, seed, count: get(
            threaded.call.remote(check_and_spoil, received=ref, seed=seed, count=count)
        ),
        **{f"actor {at}": argument_of(actor) for at, actor in enumerate([*actors[:2], *others])},
    }
    draw = random.Random(12)
    for seed, route in enumerate([*WRITES] * 2):
        source = [actors[0], async_actor, threaded, None][seed % 4]
        transport, count = draw.choice(["tensorway", "tensorway_copy"]), draw.choice([3, LARGE])
        recipe = seed, count, route
        if source is None:
            ref = put(transport, *recipe)
        elif draw.random() < 0.3:
            ref = run(source, put, transport, *recipe)
        else:
            ref = source.call.options(tensor_transport=transport).remote(make, *recipe)
            ray.wait([ref], timeout=TIMEOUT)
        write() if source is None else run(source, write)
        for name in draw.sample(list(readers), len(readers)):
            assert readers[name](ref, seed, count), (name, source, transport, recipe)
    assert get(unflagged.__ray_call__.remote(lambda self: check_and_spoil(self.first, 0)))


def test_an_async_actors_snapshot_is_taken_before_its_loop_runs_anything_else(others):
    for method in others[0].declared, others[0].undeclared.options(tensor_transport="tensorway"):
        for seed in range(3):
            assert check_and_spoil(get(method.remote(seed, LARGE, "torch")), seed)
    lent = others[0].call.options(tensor_transport="tensorway_lend").remote(values, 4)
    assert check_and_spoil(get(lent), 4)


def test_an_async_actors_arrays_are_part_of_its_snapshot(others):
    def make_and_write():
        array = np.arange(LARGE)
        asyncio.get_running_loop().call_soon(array.fill, -1)
        return array, values(1)

    make = others[0].call.options(tensor_transport="tensorway")
    array, tensor = get(make.remote(make_and_write))
    assert np.array_equal(array, np.arange(LARGE)) and check_and_spoil(tensor, 1)


def test_an_async_actor_may_lend_from_overlapping_calls(others):
    lend = others[0].call.options(tensor_transport="tensorway_lend")
    tensors = get([lend.remote(values, seed) for seed in range(12)])
    assert all(map(check_and_spoil, tensors, range(12)))


@contextlib.contextmanager
def busy(actor, tmp_path, **options):
    """Keeps one thread of an actor in a task."""
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    waiting = actor.__ray_call__.options(**options).remote(lambda _: gate.read_bytes())
    with gate.open("wb"):
        yield
    get(waiting)


def beside_tasks(actor, function):
    return get(rdt.run_beside_tasks(actor, lambda _: function()))


def test_a_ref_may_be_nested_before_its_task_has_run(actors, others, tmp_path):
    with busy(actors[0], tmp_path):
        ref = actors[0].copy.remote(values, 1)
        nested = actors[1].call.remote(lambda held: check_and_spoil(get(held["w"]), 1), {"w": ref})
        awaited = others[0].read.remote([ref], 1)
        del ref
    assert get([nested, awaited]) == [True, True]


def test_an_actor_without_the_flag_may_put_a_value_and_outlives_it(others):
    ref = run(others[2], lambda: ray.put(values(2), _tensor_transport="tensorway"))
    assert check_and_spoil(get(ref), 2)
    del ref
    eventually(lambda: run(others[2], lambda: tw.stats().refs == []))


def test_ray_put_takes_a_value_with_no_tensor_and_refs_within_a_value(actors):
    assert get(ray.put(np.arange(3), _tensor_transport="tensorway")).tolist() == [0, 1, 2]
    large = np.arange(1 << 18)
    outer = actors[0].copy.remote(lambda: (values(2), large, ray.put("inner")))
    tensor, array, inner = get(outer)
    del outer
    assert check_and_spoil(tensor, 2) and np.array_equal(array, large) and get(inner) == "inner"


def test_an_argument_arrives_while_its_actor_is_busy_and_goes_if_the_task_never_runs(
    actors, tmp_path
):
    def used():
        return beside_tasks(actors[1], lambda: (pool := tw.stats().pool).used + pool.mapped)

    def transfers():
        return sum(path.transfers for path in tw.stats().paths.values())

    run(actors[1], len, actors[0].copy.remote(values, 0))
    before, count = used(), run(actors[1], transfers)
    failed, unread = actors[0].call.remote(lambda: 1 / 0), actors[0].copy.remote(values, 3)
    with busy(actors[1], tmp_path):
        actors[1].call.remote(check_and_spoil, unread, failed)
        wanted = actors[1].call.remote(check_and_spoil, actors[0].copy.remote(values, 4), 4)
        eventually(lambda: beside_tasks(actors[1], transfers) == count + 2)
    assert get(wanted) and run(actors[1], transfers) == count + 2
    del unread
    eventually(lambda: used() <= before)


def test_a_busy_actor_fetches_only_two_arguments_ahead(actors, tmp_path):
    def transfers():
        return sum(path.transfers for path in tw.stats().paths.values())

    ref, count = actors[0].copy.remote(values, 5), run(actors[1], transfers)
    get(ref)
    with busy(actors[1], tmp_path):
        queued = [actors[1].call.remote(check_and_spoil, ref, 5) for _ in range(8)]
        eventually(lambda: beside_tasks(actors[1], transfers) >= count + 2)
        assert [beside_tasks(actors[1], transfers) for _ in range(20)] == [count + 2] * 20
    assert all(get(queued))


def test_neither_a_read_nor_a_release_waits_for_rays_transfer_thread(actors, tmp_path):
    """Ray runs its registration of transports, every receive and compiled graphs on that thread."""
    run(actors[1], len, actors[0].copy.remote(values, 0))
    own = actors[1].copy.remote(values, 5)
    name = own.hex()
    with busy(actors[1], tmp_path, concurrency_group="_ray_system"):
        assert run(actors[1], check_and_spoil, actors[0].copy.remote(values, 6), 6)
        del own
        eventually(lambda: run(actors[1], lambda: name not in str(tw.stats().refs)))


def test_a_frozen_source_holds_up_no_other_future(actors):
    pid, stuck = run(actors[2], os.getpid), actors[2].copy.remote(values, 7)
    assert check_and_spoil(get(stuck), 7)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: is_stopped(pid))
        future = stuck.future()
        healthy = actors[0].copy.remote(values, 8)
        assert check_and_spoil(healthy.future().result(20), 8)
        assert not future.done()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert check_and_spoil(future.result(TIMEOUT), 7)


def test_a_future_fails_with_the_error_of_its_task_or_its_transfer(actors):
    with pytest.raises(ZeroDivisionError):
        actors[0].copy.remote(lambda: 1 / 0).future().result(TIMEOUT)
    ref = actors[0].copy.remote(values, 9)
    set_target_for_ref(ref, [torch.zeros(1)])
    with pytest.raises(tw.MismatchError, match="shape"):
        ref.future().result(TIMEOUT)


@pytest.mark.parametrize("is_borrowed", [False, True])
def test_a_state_dict_is_a_target_for_as_long_as_its_model_lives(actors, is_borrowed):
    def load(refs):
        model = torch.nn.Linear(3, 1, bias=False).requires_grad_(False)
        set_target_for_ref(refs[0], list(model.state_dict().values()))
        for _ in range(2):
            model.weight.zero_()
            get(refs * 2)
            assert torch.equal(model.weight[0], values(10, 3))
        return weakref.ref(model.weight.untyped_storage())

    def load_and_drop(refs):
        return load(refs)() is None and check_and_spoil(get(refs[0])["weight"][0], 10, 3)

    refs = [actors[0].copy.remote(lambda: {"weight": values(10, 3)[None]})]
    if is_borrowed:
        assert run(actors[1], load_and_drop, refs)
    else:
        storage = load(refs)
        refs.clear()
        eventually(lambda: storage() is None)


def test_many_targets_are_all_kept_and_a_wrong_count_is_refused(actors):
    refs = [ray.put(values(seed, 3), _tensor_transport="tensorway") for seed in range(150)]
    rows = torch.zeros(150, 3)
    for ref, row in zip(refs, rows, strict=True):
        set_target_for_ref(ref, [row])
    get(refs)
    assert torch.equal(rows, torch.stack([values(seed, 3) for seed in range(150)]))
    set_target_for_ref(refs[0], list(rows[:2]))
    with pytest.raises(ValueError, match="1 tensors, but 2 targets"):
        get(refs[0])


def test_a_target_device_keeps_layouts_and_ties(actors):
    ref = actors[0].copy.remote(lambda: [torch.eye(2).to_sparse(), *values(11, 3).expand(2, 3)])
    ray.experimental.set_target_device_for_ref(ref, "cpu")
    sparse, first, second = get(ref)
    assert sparse.is_sparse and torch.equal(sparse.to_dense(), torch.eye(2))
    assert first.data_ptr() == second.data_ptr() and check_and_spoil(first, 11, 3)


@pytest.mark.slow
def test_a_borrower_does_not_keep_the_source_alive(actors):
    source = start_worker()
    pid = run(source, os.getpid)
    ref = source.copy.remote(values, 12)
    ray.wait([ref], timeout=TIMEOUT)
    assert run(actors[0], lambda refs: check_and_spoil(get(refs[0]), 12), [ref])
    del source, ref
    eventually(lambda: has_ended(pid))


@pytest.mark.slow
def test_a_large_result_is_released_when_its_owner_dies(actors):
    def order(source):
        kept["ref"] = source.copy.remote(values, 13)
        ray.wait([kept["ref"]])
        return kept["ref"].hex()

    owner = start_worker()
    name = run(owner, order, actors[0])
    assert run(owner, lambda: check_and_spoil(get(kept["ref"]), 13))
    assert name in str(run(actors[0], tw.stats).refs)
    ray.kill(owner)
    eventually(lambda: name not in str(run(actors[0], tw.stats).refs))


@pytest.mark.slow
def test_the_first_hop_to_a_new_actor_does_not_race_for_rays_manager(actors):
    """Two threads could each create one, and the task then timed out with "not found in RDT"."""

    def count_creations():
        create, kept["created"] = ray.experimental.RDTManager.__init__, []
        ray.experimental.RDTManager.__init__ = lambda self: kept["created"].append(create(self))

    reader = start_worker()
    run(reader, count_creations)
    assert run(reader, check_and_spoil, actors[0].copy.remote(values, 14), 14)
    assert run(reader, lambda: kept["created"]) == []
    assert run(reader, lambda: ray._private.worker.global_worker._rdt_manager is not None)
    ray.kill(reader)


def test_a_missing_private_name_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(ray.experimental.RDTManager, "is_managed_object")
    with pytest.raises(tw.ConfigError, match=r"lacks .*RDTManager\.is_managed_object"):
        hooks.require.__wrapped__("transport")
