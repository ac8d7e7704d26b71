"""verl's own trainer worker, rollout workers and manager on Ray, and then Tensorway's manager."""

import asyncio
import os
import sys

import pytest
import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.import_utils import load_class_from_fqn

import tensorway as tw
from support import TESTS
from support.processes import eventually
from support.verl_jobs import Replica, Trainer, compose, documented, engine_config, start_group

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Job:
    """Starting a worker takes seconds, so all start at once and the tests share what survives."""

    def __init__(self, folder):
        self.config = config = compose(
            *documented("Weight sync"),
            *documented("Options"),
            *documented("Replicas that join or die"),
            "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
            # No test may pass by waiting for a timeout.
            "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.tensorway.timeout=3600",
        )
        self.trainer = start_group(
            Trainer, 2, folder / "trainer", config=config.actor_rollout_ref, role="actor"
        )
        starting = self.trainer.init_model()
        self.steady, self.joiner, *self.victims = (
            Replica(rank, config, folder) for rank in range(5)
        )
        self.pair = Replica(5, config, folder, size=2)
        ray.get(starting)
        self.trainer.use_engine(engine_config(config))
        self.steps, self.weights = 0, None

    def our_manager(self, *replicas, **options):
        name = self.config.actor_rollout_ref.rollout.checkpoint_manager_class
        config = engine_config(self.config)
        config.engine_kwargs["tensorway"].update(options)
        return load_class_from_fqn(name)(config, self.trainer, list(replicas))

    def step(self, fails=False):
        before, self.weights = self.weights, self.trainer.step(fails)[0]
        assert self.weights != before
        self.steps += 1
        return self.steps

    def all_have_the_weights(self, *replicas):
        return all(got == self.weights for each in replicas for got in each.loaded(self.steps))


@pytest.fixture(scope="module")
def job(sealed, tmp_path_factory):
    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    ray.init(
        address="local",
        num_cpus=10,
        object_store_memory=256 << 20,
        include_dashboard=False,
        runtime_env={"env_vars": {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}},
        _node_ip_address="198.18.0.1" if "TENSORWAY_TEST_HOSTS" in os.environ else None,
    )
    try:
        yield Job(tmp_path_factory.mktemp("verl"))
    finally:
        ray.shutdown()


def test_with_verls_manager_every_live_replica_has_equal_tensors_as_one_joins_and_one_dies(job):
    steady, joiner, victim = job.steady, job.joiner, job.victims.pop()
    manager = CheckpointEngineManager(engine_config(job.config), job.trainer, [steady, victim])
    metrics = manager.update_weights(job.step())
    assert job.all_have_the_weights(steady, victim) and len(job.weights) == 26
    assert (metrics["tensorway/workers"], metrics["tensorway/failed_workers"]) == (2, 0)

    manager.add_replicas([joiner])
    manager.update_weights(job.step())
    assert job.all_have_the_weights(steady, victim, joiner)

    victim.set_faults("die")
    with pytest.raises(ray.exceptions.RayActorError):
        manager.update_weights(job.step())
    interrupted, weights = job.steps, job.weights
    manager.remove_replicas([victim])
    manager.update_weights(job.step())
    assert steady.loaded(interrupted) == joiner.loaded(interrupted) == [weights]
    assert job.all_have_the_weights(steady, joiner)
    assert steady.state == joiner.state == "generating"

    manager.add_replicas([victim])
    with pytest.raises(ray.exceptions.RayActorError):
        manager.update_weights(job.step())
    manager.remove_replicas([victim])
    manager.update_weights(job.steps)
    assert job.all_have_the_weights(steady, joiner)
    assert steady.ask(lambda _: "tensorway.ray" in sys.modules) == [False]


def test_our_manager_serves_a_replica_that_joins_during_the_sync(job, monkeypatch):
    manager = job.our_manager(job.steady)
    monkeypatch.setattr(job.steady, "on_release", lambda: manager.add_replicas([job.joiner]))
    assert manager.update_weights(job.step())["tensorway/dropped_replicas"] == 0
    assert job.all_have_the_weights(job.steady, job.joiner)
    assert job.steady.state == job.joiner.state == "generating"


def test_our_manager_drops_replicas_that_die_before_the_sync_or_in_it_or_raise(job):
    dead, pair, failing = job.victims.pop(), job.pair, job.joiner
    manager = job.our_manager(dead, pair, job.steady, failing)
    manager.update_weights(job.step())
    assert job.all_have_the_weights(*manager.replicas)

    ray.kill(dead.workers[0])
    eventually(lambda: is_dead(dead))
    pair.set_faults("die", "hang")  # As tensor-parallel workers do, one waits for the other.
    failing.set_faults("raise")
    assert manager.update_weights(job.step())["tensorway/dropped_replicas"] == 3
    assert manager.replicas == [job.steady] and job.all_have_the_weights(job.steady)
    assert job.steady.state == "generating"
    assert [each.state for each in (dead, pair, failing)] == ["refusing"] * 3
    assert isinstance(manager.failed_replicas[pair], ray.exceptions.RayActorError)
    assert "the rollout fails" in str(manager.failed_replicas[failing])

    manager.add_replicas([failing])
    assert manager.update_weights(job.step())["tensorway/dropped_replicas"] == 0
    assert job.all_have_the_weights(job.steady, failing) and failing.state == "generating"


def test_our_manager_drops_replicas_whose_server_or_engine_dies_in_the_sync(job):
    blocked, waiting = job.victims.pop(), job.joiner
    manager = job.our_manager(blocked, job.steady, waiting)
    blocked.set_faults("lose the server")
    waiting.set_faults("lose the engine")
    metrics = manager.update_weights(job.step())
    assert (metrics["tensorway/workers"], metrics["tensorway/dropped_replicas"]) == (1, 2)
    assert manager.replicas == [job.steady] and job.all_have_the_weights(job.steady)
    assert job.steady.state == "generating"
    assert isinstance(manager.failed_replicas[blocked], ray.exceptions.ActorDiedError)
    assert "engine has died" in str(manager.failed_replicas[waiting])
    assert is_dead(blocked) and not is_dead(waiting)

    ray.get(waiting.servers[0].set_errored.remote(False))
    waiting.ask(lambda worker: worker.server_adapter.wake.set())
    eventually(lambda: waiting.ask(lambda w: w.server_adapter.is_loading) == [False])
    manager.add_replicas([waiting])
    assert manager.update_weights(job.step())["tensorway/dropped_replicas"] == 0
    assert job.all_have_the_weights(job.steady, waiting)


def is_dead(replica):
    try:
        replica.ask(lambda _: None)
    except ray.exceptions.RayActorError:
        return True
    return False


def test_our_manager_raises_and_drops_nothing_if_the_trainer_or_every_replica_fails(job):
    manager = job.our_manager(job.steady, job.joiner)
    with pytest.raises(AssertionError, match="the trainer fails"):
        manager.update_weights(job.step(fails=True))
    for replica in manager.replicas:
        eventually(lambda r=replica: r.ask(lambda w: w.server_adapter.is_loading) == [False])
        replica.set_faults("raise")
    with pytest.raises(AssertionError, match="the rollout fails"):
        manager.update_weights(job.step())
    assert job.steady.state == job.joiner.state == "paused" and not manager.failed_replicas
    manager.update_weights(job.step())
    assert job.all_have_the_weights(job.steady, job.joiner)


def test_our_manager_drops_a_replica_that_stops_answering(job, monkeypatch):
    async def never():
        await asyncio.Event().wait()

    manager = job.our_manager(job.steady, job.joiner, timeout=10)
    monkeypatch.setattr(job.joiner, "release_kv_cache", never)
    manager.update_weights(job.step())
    assert manager.replicas == [job.steady] and job.all_have_the_weights(job.steady)
    assert isinstance(error := manager.failed_replicas[job.joiner], tw.DeadlineError)
    assert "freeing its cache after 10s" in str(error)
