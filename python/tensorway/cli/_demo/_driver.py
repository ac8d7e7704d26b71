"""Runs the demo: step, sync, prove, and print the times."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorway.cli._common import terminal
from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.local_ray import local_ray, result, start_actor
from tensorway.cli._common.units import format_bytes, format_seconds, significant

_ROLLOUTS = 2
_WARM_SYNCS = 3
# The object store goes first: once an actor has used any direct transport, Ray pickles its
# ordinary tensors a second time, which would make the store look slower than it is.
_TRANSPORTS = {"object store": None, "gloo": "gloo", "tensorway": "tensorway"}


@dataclass(frozen=True)
class _Sync:
    loss: float
    seconds: float
    gap_before: float
    gap_after: float


def run(model: str, folder: Path) -> None:
    with terminal.progress() as say:
        say("Starting Ray")
        with local_ray():
            say(f"Loading {model} into a trainer and {_ROLLOUTS} rollout actors")
            trainer, rollouts = _start_actors(str(folder))
            count, nbytes = result(trainer.size.remote())
            syncs = {name: _train(trainer, rollouts, name, say) for name in _TRANSPORTS}
            paths = set(result([rollout.path.remote() for rollout in rollouts]))

    title = f"{model}: {count} tensors, {format_bytes(nbytes)}, to {_ROLLOUTS} rollout actors"
    _report(title, syncs, ", ".join(sorted(paths)))


def _start_actors(folder: str) -> tuple[Any, list[Any]]:
    from ray.experimental.collective import create_collective_group

    from tensorway.cli._demo._actors import Rollout, Trainer

    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    trainer = start_actor(Trainer, direct=True, env=env)
    rollouts = [start_actor(Rollout, direct=True, env=env) for _ in range(_ROLLOUTS)]
    result([actor.open.remote(folder) for actor in (trainer, *rollouts)])
    create_collective_group([trainer, *rollouts], backend="gloo")
    return trainer, rollouts


def _train(trainer: Any, rollouts: list[Any], name: str, say: Callable[[str], None]) -> list[_Sync]:
    """Steps and syncs over one transport, and proves each time that the sync did the work."""
    syncs = []
    for number in range(1, _WARM_SYNCS + 2):
        say(f"Optimizer step and sync {number} of {_WARM_SYNCS + 1} over {name}")
        loss = result(trainer.step.remote())
        expected = result(trainer.logits.remote())
        before = min(_gaps(expected, rollouts))
        if not before > 0:
            raise CommandError("the step left the logits unchanged, so a sync would prove nothing")
        seconds = _sync(trainer, rollouts, _TRANSPORTS[name])
        after = _gaps(expected, rollouts)
        if any(gap != 0 for gap in after):
            raise CommandError(f"after a sync over {name} the rollouts' logits are off by {after}")
        syncs.append(_Sync(loss, seconds, before, max(after)))
    return syncs


def _sync(trainer: Any, rollouts: list[Any], transport: str | None) -> float:
    send = trainer.weights.options(tensor_transport=transport) if transport else trainer.weights
    start = time.perf_counter()
    weights = send.remote()
    result([rollout.load.remote(weights) for rollout in rollouts])
    return time.perf_counter() - start


def _gaps(expected: Any, rollouts: list[Any]) -> list[float]:
    """How far each rollout's logits are from the trainer's, at most."""
    outputs = result([rollout.logits.remote() for rollout in rollouts])
    return [float(np.abs(logits - expected).max()) for logits in outputs]


def _report(title: str, syncs: dict[str, list[_Sync]], path: str) -> None:
    warm = {name: statistics.median(s.seconds for s in runs[1:]) for name, runs in syncs.items()}
    table = terminal.table(
        title,
        transport="left",
        cold="right",
        warm="right",
        vs_tensorway="right",
        logit_gap_before="right",
        after="right",
    )
    for name, runs in syncs.items():
        table.add_row(
            name,
            format_seconds(runs[0].seconds),
            format_seconds(warm[name]),
            f"{significant(warm[name] / warm['tensorway'])}x",
            f"{min(sync.gap_before for sync in runs):.2g}",
            f"{max(sync.gap_after for sync in runs):.2g}",
            style="bold" if name == "tensorway" else None,
        )
    steps = [sync for runs in syncs.values() for sync in runs]
    console = terminal.console()
    console.print(table)
    console.print(
        f"{len(steps)} AdamW steps took the loss from {steps[0].loss:.3f} to {steps[-1].loss:.3f}. "
        "Both rollouts' logits differed from the trainer's before every sync, and equal them "
        "exactly after it.",
        "A time runs from the driver's call until both rollouts have loaded the weights into their "
        f"models. Cold is a transport's first sync, and warm the median of the next {_WARM_SYNCS}. "
        f"Tensorway's path: {path}.",
        "`tensorway bench ray` also compares with NIXL and Ray's zero-copy object store.",
        sep="\n",
    )
