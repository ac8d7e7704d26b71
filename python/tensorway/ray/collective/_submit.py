"""Turns one call into tasks on its actors. `_steps` says what they do."""

import contextlib
import importlib
import threading
import uuid
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from tensorway._compat.ray import rdt
from tensorway._errors import ConfigError
from tensorway.ray._driver_ops.ops import Call
from tensorway.ray._rdt.source import ReadOnly

# An ordinary actor runs a caller's tasks in order, so two calls must not interleave theirs.
_submitting = threading.Lock()


def submit(call: Call, refs: list[Any], actors: list[Any], helper: Any = None) -> list[Any]:
    """A ref for each of `actors`. `helper` is one more rank, the last, and gets no result."""
    for actor in actors:
        if not rdt.can_return_direct(actor):
            raise ConfigError(
                f"{actor} cannot keep a result, since Ray Direct Transport is off for its class; "
                "declare it with @ray.remote(enable_tensor_transport=True)"
            )
    # These two load torch, which importing this package should not.
    importlib.import_module("tensorway.ray._transport")
    from tensorway.ray.collective import _steps

    ranks = actors if helper is None else [*actors, helper]
    key, members = uuid.uuid4().hex, tuple(map(repr, ranks))
    stages: list[Any] = []
    launches: list[Any] = []

    def task(actor: Any, step: Any, *args: Any, **options: Any) -> Any:
        # One rank cannot repeat its part alone.
        options |= {"name": f"tensorway.{call.kind}.{step.__name__}", "max_task_retries": 0}
        return actor.__ray_call__.options(**options).remote(step, key, *args)

    try:
        with _submitting:
            for rank, (actor, ref) in enumerate(zip(ranks, refs, strict=True)):
                stages.append(task(actor, _steps.stage, call, members, rank, ref, ReadOnly))
            for actor in ranks:
                launches.append(task(actor, _steps.launch, actor is not helper, *stages))
            # Nothing else writes a result and every reader gets a copy, so it needs no snapshot.
            results = [
                task(actor, _steps.finish, *launches, tensor_transport="tensorway_lend")
                for actor in actors
            ]
            if helper is not None:
                task(helper, _steps.finish, *launches)
    except BaseException:
        _FailureCleanup(key, ranks, stages + launches, has_failed=True)
        raise
    _FailureCleanup(key, ranks, launches, has_failed=False)
    return results


class _FailureCleanup:
    """Ray skips the tasks that follow a failed one, so this tells the actors to drop the call."""

    def __init__(self, key: str, actors: list[Any], refs: list[Any], has_failed: bool) -> None:
        self._key, self._actors, self._has_failed = key, actors, has_failed
        self._lock, self._left = threading.Lock(), len(refs)
        for ref in refs:
            ref.future().add_done_callback(self._on_done)

    def _on_done(self, future: Future[Any]) -> None:
        with self._lock:
            self._has_failed |= future.exception() is not None
            self._left -= 1
            if self._left:
                return
            actors, self._actors = self._actors, []
        if self._has_failed:
            # This is Ray's own thread, which must not wait for Ray.
            threading.Thread(None, self._sweep, "tensorway-sweep", (actors,), daemon=True).start()

    def _sweep(self, actors: list[Any]) -> None:
        from tensorway.ray.collective import _steps

        for actor in actors:
            if ray.is_initialized():
                with contextlib.suppress(RayError):
                    actor.__ray_call__.remote(_steps.discard, self._key)
