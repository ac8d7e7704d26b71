"""The engine, called as verl calls it. This process is the trainer, and workers are on host 2."""

import asyncio
import inspect
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry

import tensorway as tw
import tensorway.verl
from support import devices
from support.processes import Process, eventually, kept
from support.ranks import outcome
from tensorway.verl import Engine

pytestmark = pytest.mark.slow

BUCKET = 1 << 20
WAYS = pytest.mark.parametrize("delta", [False, True], ids=["whole", "delta"])


def model(step=0):
    """Each step changes 1% of the elements."""
    source = torch.Generator().manual_seed(0)
    weights = {f"w{at}": torch.randn(512, 512, generator=source).bfloat16() for at in range(16)}
    for _ in range(step):
        for weight in weights.values():
            weight.view(torch.int16)[torch.rand(512, 512, generator=source) < 0.01] += 1
    return weights


def bits(weights):
    return [
        (
            name,
            each.dtype,
            each.shape,
            each.cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes(),
        )
        for name, each in (weights.items() if isinstance(weights, dict) else weights)
    ]


def make(options):
    kept["engine"] = Engine(BUCKET, **{"timeout": 3600} | options)


def call(method, **arguments):
    return getattr(kept["engine"], method)(**arguments)


def load(fault=None, device="cpu"):
    async def load():
        came = []
        async for name, tensor in kept["engine"].receive_weights(global_steps=0):
            assert tensor.device.type == device
            came += bits([(name, tensor)])
            if fault and len(came) == 3:
                fault()
        return came

    return asyncio.run(load())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError


def moved():
    """Over the network. What is relayed within a host is copied whole, since that is faster."""
    return sum(sums.nbytes for path, sums in tw.stats().paths.items() if path == "tcp")


class Job:
    def __init__(self, spawn, **options):
        self._spawn, self._options = spawn, options
        self.trainer = Engine(BUCKET, is_master=True, **{"timeout": 3600} | options)

    def worker(self):
        (process := self._spawn(host=2))(make, self._options)
        return process

    def connect(self, workers):
        metadata = [self.trainer.prepare(), *(each(call, "prepare") for each in workers)]
        for_trainer, for_workers = Engine.build_topology(1, len(workers), metadata)
        self.trainer.init_process_group(**{key: each[0] for key, each in for_trainer.items()})
        for at, worker in enumerate(workers):
            worker(call, "init_process_group", **{k: v[at] for k, v in for_workers.items()})

    def send(self, weights):
        pairs = iter(weights.items()) if isinstance(weights, dict) else weights
        return asyncio.run(self.trainer.send_weights(pairs, global_steps=0))

    def sync(self, weights, workers):
        self.connect(workers)
        for worker in workers:
            worker.start(load)
        self.metrics = self.send(weights)
        results = [worker.result() for worker in workers]
        self.trainer.finalize()
        for worker in workers:
            worker(call, "finalize")
        return results


@pytest.fixture
def start(spawn, hosts, monkeypatch):
    monkeypatch.setattr(Process, "preloaded", (*Process.preloaded, "verl.checkpoint_engine"))
    return lambda **options: Job(spawn, **options)


def test_the_public_names_and_the_options_are_as_documented():
    assert tensorway.verl.__all__ == ["Engine", "Manager"]
    assert CheckpointEngineRegistry.get("tensorway") is Engine
    assert not inspect.isabstract(Engine)
    for options, words in [
        ({"deltas": True}, "no option 'deltas'; its options are delta, relay, dtype, keep_f"),
        ({"delta": "yes"}, "delta is 'yes', but must be true or false"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"keep_float32": 3}, "must be a list of patterns"),
        ({"timeout": -1}, "timeout is -1"),
    ]:
        with pytest.raises(tw.ConfigError, match=words):
            Engine(BUCKET, **options)


@WAYS
def test_weights_of_every_kind_arrive_in_order_and_a_sync_leaves_only_its_bases(start, delta):
    def weights(step):
        source = torch.Generator().manual_seed(step)
        yield "larger than a bucket", torch.randn(1000, 1000, generator=source)
        yield "scalar", torch.tensor(step)
        yield "empty", torch.empty(0, 8)
        yield "parameter", torch.nn.Parameter(torch.randn(7, 5, generator=source))
        yield "transposed", torch.randn(300, 200, generator=source).t()
        yield "fp8", torch.randn(64, 64, generator=source).to(torch.float8_e4m3fn)
        yield "grows", torch.ones(3 + step, dtype=[torch.float16, torch.int32][step % 2])
        yield f"only in step {step}", torch.ones(1)
        reused = torch.empty(100_000)
        for at in range(8):
            yield f"reused {at}", reused.normal_(generator=source)

    def held():
        return [ref for ref in tw.stats().refs if (ref.label or "").startswith("verl")]

    job, before = start(delta=delta), len(held())
    workers = [job.worker(), job.worker()]
    for step in range(3):
        expected = bits((name, weight.detach()) for name, weight in weights(step))
        assert job.sync(weights(step), workers) == [expected] * 2
        assert job.metrics["tensorway/bytes"] == sum(len(each[3]) for each in expected)
        assert len(held()) <= before + 16 * delta
        assert [worker(lambda: tw.stats().refs) for worker in workers] == [[], []]
    assert job.sync({}, workers) == [[], []] and len(held()) <= before


def test_dtype_rounds_all_but_vectors_scales_and_what_is_named(start):
    names = "up.weight", "up.weight_scale_inv", "0.gate.weight"
    weights = {name: torch.randn(8, 8) for name in names}
    weights |= {"bias": torch.randn(8), "half": torch.randn(8, 8).half()}
    job = start(dtype="bfloat16", keep_float32=["*.gate.weight"])
    expected = weights | {"up.weight": weights["up.weight"].bfloat16()}
    assert job.sync(weights, [job.worker()]) == [bits(expected)]


@pytest.mark.parametrize("relay", [False, True])
def test_deltas_move_few_bytes_and_a_new_stale_or_damaged_copy_costs_only_time(start, relay):
    def damage():
        next(iter(kept["engine"]._received._tensors.values()))[5, 5] += 1

    def shares(step, workers):
        before = [worker(moved) for worker in workers]
        assert job.sync(model(step), workers) == [bits(model(step))] * len(workers)
        return [
            (worker(moved) - was) / (8 << 20) for worker, was in zip(workers, before, strict=True)
        ]

    job = start(delta=True, relay=relay)
    steady, stale, new = job.worker(), job.worker(), job.worker()
    assert sum(shares(0, [steady, stale])) >= 1
    assert max(shares(1, [steady, stale])) <= 0.03
    assert max(shares(2, [steady])) <= 0.03
    steady(damage)
    of_damaged, of_stale, of_new = shares(3, [steady, stale, new])
    assert of_damaged < 0.05 and (relay or min(of_stale, of_new) >= 1)
    assert max(shares(4, [steady, stale, new])) <= 0.03


@WAYS
def test_the_others_get_everything_when_workers_die_or_raise(start, delta):
    job = start(delta=delta)
    early, dying, failing, steady = workers = [job.worker() for _ in range(4)]
    job.sync(model(0), workers)
    job.connect(workers)
    early.kill()
    dying.start(load, die), failing.start(load, fail), steady.start(load)
    metrics = job.send(model(1))
    assert (metrics["tensorway/workers"], metrics["tensorway/failed_workers"]) == (1, 3)
    assert steady.result() == bits(model(1))
    assert isinstance(outcome(failing), ZeroDivisionError)
    assert job.sync(model(2), [failing, steady]) == [bits(model(2))] * 2


def test_a_frozen_worker_is_left_behind_and_raises_when_it_wakes(start):
    job = start(timeout=5)
    frozen, steady = workers = [job.worker(), job.worker()]
    job.connect(workers)
    frozen.freeze()
    frozen.start(load), steady.start(load)
    assert job.send(model())["tensorway/failed_workers"] == 1
    assert steady.result() == bits(model())
    frozen.thaw()
    assert isinstance(outcome(frozen), tw.ReleasedError)


def test_the_trainer_gathers_every_weight_even_if_it_cannot_send_them(start):
    job = start(delta=True)
    job.connect([worker := job.worker()])
    worker.start(load, die)
    assert job.send(pairs := iter(model().items()))["tensorway/workers"] == 0
    assert list(pairs) == []

    job.connect([job.worker()])
    with pytest.raises(ValueError, match="'w' comes twice"):
        job.send(pairs := iter([("w", torch.ones(1))] * 3))
    assert list(pairs) == []


@WAYS
def test_an_error_of_the_trainer_reaches_it_and_the_workers_and_harms_no_later_sync(start, delta):
    def weights():
        yield from list(model(1).items())[:9]
        raise tw.PeerLostError("of the trainer's own all-gather")

    job = start(delta=delta)
    job.sync(model(0), [worker := job.worker()])
    job.connect([worker])
    worker.start(load)
    with pytest.raises(tw.PeerLostError, match="own all-gather"):
        job.send(weights())
    assert isinstance(outcome(worker), tw.ReleasedError)
    assert job.sync(model(2), [worker]) == [bits(model(2))]


def test_a_sync_waits_for_a_rollout_that_is_still_loading_the_one_before():
    trainer, worker = Engine(BUCKET, is_master=True), Engine(BUCKET)

    def topology(timeout):
        metadata = pickle.loads(pickle.dumps([trainer.prepare(), worker.prepare()]))
        return Engine.build_topology(1, 1, [each | {"timeout": timeout} for each in metadata])

    async def load_slowly():
        assert [name async for name, _ in worker.receive_weights()] == ["w"]
        sending.result()
        with pytest.raises(tw.DeadlineError, match="for the sync before this one has not ended"):
            topology(0.1)
        return pool.submit(topology, 3600)

    worker.init_process_group(stream=topology(3600)[1]["stream"][0])
    trainer.init_process_group(readers=1)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(asyncio.run, trainer.send_weights([("w", torch.ones(1))]))
        asyncio.run(load_slowly()).result()
    trainer.finalize()


@WAYS
def test_weights_go_from_a_device_to_a_device_and_no_copy_stays_there(start, spawn, doubles, delta):
    def send(step):
        pairs = ((name, devices.to_device(each)) for name, each in model(step).items())
        asyncio.run(kept["engine"].send_weights(pairs))

    trainer, worker = spawn(host=2), spawn(host=2)
    for process in trainer, worker:
        process(devices.install, doubles / "libcuda.so.1")
        process(make, {"delta": delta, "is_master": process is trainer})
    for step in range(2):
        stream = trainer(call, "prepare")["stream"]
        trainer(call, "init_process_group", readers=1)
        worker(call, "init_process_group", stream=stream)
        trainer.start(send, step)
        assert worker(load, device="toy") == bits(model(step))
        trainer.result()
        eventually(lambda: trainer(devices.used) < BUCKET and worker(devices.used) < BUCKET)
    assert trainer(devices.breaches) == worker(devices.breaches) == 0
