"""A manager that finishes a sync without the replicas that fail in it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.ray_utils import auto_await

from tensorway._errors import DeadlineError
from tensorway._runtime import process
from tensorway.verl._options import NAME, Options

# How many seconds a dropped replica has to answer that it now refuses requests.
_REJECT_TIMEOUT = 5.0
# How many seconds a failed replica's workers have to leave the sync before they are killed.
_FINALIZE_TIMEOUT = 10.0
# How many seconds pass between two checks of a server whose replica is loading weights.
_POLL_INTERVAL = 1.0

_Replica = Any
_Step = Callable[[_Replica], Awaitable[Any]]


class Manager(CheckpointEngineManager):  # type: ignore[misc]
    """verl's ``CheckpointEngineManager``, but for what it does when replicas join or fail.

        +actor_rollout_ref.rollout.checkpoint_manager_class=tensorway.verl.Manager

    Attributes:
        failed_replicas: Each replica that has been dropped, with its error.
    """

    def __init__(self, config: Any, actor_wg: Any, replicas: list[_Replica]) -> None:
        super().__init__(config, actor_wg, replicas)
        self.failed_replicas: dict[_Replica, BaseException] = {}
        self._options = Options.parse(config.engine_kwargs.get(NAME, {}))

    @auto_await  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None) -> Any:
        """When it returns, every replica in ``replicas`` has the weights and is generating.

        One that dies, raises or stops answering is dropped. One that is added meanwhile is served
        next. This raises if the trainer fails, or if no replica would be left.
        """
        if self.backend != NAME:
            return await super().update_weights(global_steps)
        served, metrics = set[_Replica](), dict[str, float]()
        while waiting := [replica for replica in self.replicas if replica not in served]:
            served.update(waiting)
            metrics = await self._sync(waiting, global_steps) | metrics
        dropped = served.intersection(self.failed_replicas).difference(self.replicas)
        return metrics | {"tensorway/dropped_replicas": len(dropped)}

    async def _sync(self, replicas: list[_Replica], global_steps: int | None) -> dict[str, float]:
        """Each step takes those that fail in it out of `replicas`."""
        await self._on_each(replicas, "pausing", lambda each: each.abort_all_requests())
        await self._on_each(replicas, "freeing its cache", lambda each: each.release_kv_cache())
        while not await self._connect(replicas):
            pass
        sending = asyncio.gather(
            *self.actor_wg.update_weights(global_steps=global_steps, mode=self.backend)
        )
        await self._on_each(
            replicas, "loading weights", lambda each: _load(each, global_steps), sending
        )
        await self._on_trainer("finalize")
        await self._on_each(replicas, "ending the sync", lambda each: _call(each, "finalize"))
        await self._on_each(replicas, "restoring its cache", lambda each: each.resume_kv_cache())
        await self._on_each(replicas, "resuming", lambda each: each.resume_generation())
        return {key: value for ranks in sending.result() for key, value in (ranks or {}).items()}

    async def _connect(self, replicas: list[_Replica]) -> bool:
        """False if a replica fails after it was counted, since the trainer would wait for it."""
        of_trainer = await self._on_trainer("prepare")
        prepared = await self._on_each(replicas, "preparing", lambda each: _call(each, "prepare"))
        of_workers = [metadata for workers in prepared for metadata in workers]
        for_trainer, for_workers = await asyncio.to_thread(
            self.backend_cls.build_topology,
            len(of_trainer),
            len(of_workers),
            of_trainer + of_workers,
        )
        await self._on_trainer("init_process_group", **for_trainer)
        # Every worker is given the same arguments.
        arguments = {name: values[0] for name, values in for_workers.items() if values}
        joined = await self._on_each(
            replicas, "connecting", lambda each: _call(each, "init_process_group", **arguments)
        )
        return len(joined) == len(prepared)

    def _on_trainer(self, method: str, **arguments: list[Any]) -> Awaitable[list[Any]]:
        methods = [method] * self.actor_wg.world_size
        return asyncio.gather(*self.actor_wg.execute_checkpoint_engine(method=methods, **arguments))

    async def _on_each(
        self,
        replicas: list[_Replica],
        doing: str,
        step: _Step,
        sending: Awaitable[Any] | None = None,
    ) -> list[Any]:
        """The results of the replicas that succeed. Their time counts from the end of `sending`."""
        tasks = [asyncio.create_task(_attempt(step, replica)) for replica in replicas]
        try:
            if sending is not None:
                await sending
            if tasks:
                await asyncio.wait(tasks, timeout=self._options.limit)
        finally:
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        late = DeadlineError(f"a replica was still {doing} after {self._options.limit:g}s")
        errors = {
            replica: late if isinstance(outcome, asyncio.CancelledError) else outcome
            for replica, outcome in zip(replicas, outcomes, strict=True)
            if isinstance(outcome, BaseException)
        }
        if errors and all(replica in errors for replica in self.replicas):
            raise next(iter(errors.values()))
        replicas[:] = [replica for replica in replicas if replica not in errors]
        await asyncio.gather(*(self._drop(each, doing, error) for each, error in errors.items()))
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]

    async def _drop(self, replica: _Replica, doing: str, error: BaseException) -> None:
        self.remove_replicas([replica])
        self.failed_replicas[replica] = error
        process.logger.error(
            "dropped replica %s, which failed while %s: %s", replica.replica_rank, doing, error
        )
        # It may hold a mix of weights, so it never resumes, and requests must not wait for that.
        # verl's replica for SGLang ignores `reject_request`.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(replica.abort_all_requests(reject_request=True), _REJECT_TIMEOUT)


async def _attempt(step: _Step, replica: _Replica) -> Any:
    try:
        return await step(replica)
    except Exception:
        # Its other workers may be waiting for the one that failed, and the trainer for them.
        await _leave_sync(replica)
        raise


async def _leave_sync(replica: _Replica) -> None:
    """Workers that answer are left alive, so that the replica can be added again."""
    calls = (worker.execute_checkpoint_engine.remote("finalize") for worker in replica.workers)
    try:
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), _FINALIZE_TIMEOUT)
    except TimeoutError:
        # A worker that is blocked runs no other call, and the trainer waits for it until it dies.
        process.logger.error("killing the blocked workers of replica %s", replica.replica_rank)
        for worker in replica.workers:
            ray.kill(worker)


async def _load(replica: _Replica, global_steps: int | None) -> None:
    """Raises if a server dies meanwhile, which its workers may never notice.

    verl's adapter for vLLM waits for the server in a synchronous ``recv`` that has no timeout.
    """
    loads = (worker.update_weights.remote(global_steps=global_steps) for worker in replica.workers)
    tasks: list[asyncio.Future[Any]] = [asyncio.gather(*loads)]
    tasks += [asyncio.create_task(_poll_until_dead(server)) for server in replica.servers]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _poll_until_dead(server: Any) -> None:
    # A nested function is pickled whole, so the server does not have to import Tensorway.
    def check(actor: Any) -> None:
        # vLLM's engine has processes of its own, and the server's actor outlives them.
        if getattr(getattr(actor, "engine", None), "errored", False):
            raise RuntimeError("the server's vLLM engine has died")

    while True:
        # Ray raises this while it cannot reach an actor that may be alive.
        with contextlib.suppress(ray.exceptions.ActorUnavailableError):
            await server.__ray_call__.remote(check)
        await asyncio.sleep(_POLL_INTERVAL)


def _call(replica: _Replica, method: str, **arguments: Any) -> Awaitable[list[Any]]:
    """Calls a method of the engine in each of the replica's workers."""
    calls = (w.execute_checkpoint_engine.remote(method, **arguments) for w in replica.workers)
    return asyncio.gather(*calls)
