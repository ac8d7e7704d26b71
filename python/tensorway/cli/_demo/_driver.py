"""Runs the demo's program three ways, checks what it reports, and prints the times."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import ray

from tensorway.cli._common import terminal
from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.local_ray import local_ray
from tensorway.cli._common.units import format_bytes, format_seconds, significant

_PROGRAM = Path(__file__).with_name("program.py")
_ZERO_COPY = "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"
_OURS = "tensorway run"
# Each way's words before the program, and whether it has Ray's option for zero copies.
_WAYS = {
    "python": ([], False),
    "python, zero-copy": ([], True),
    _OURS: (["-m", "tensorway", "run"], False),
}


def run(model: str, folder: Path) -> None:
    reports = {}
    with terminal.progress() as say:
        for name, (words, has_zero_copy) in _WAYS.items():
            say(f"{name}: loading {model} into a trainer and two rollout actors, and syncing")
            # The workers inherit these from Ray.
            os.environ |= {_ZERO_COPY: str(int(has_zero_copy)), "HF_HUB_OFFLINE": "1"}
            with local_ray():
                reports[name] = _run_program(name, words, folder)
    _print(model, reports)


def _run_program(name: str, words: list[str], folder: Path) -> Any:
    env = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    command = [sys.executable, *words, str(_PROGRAM), str(folder)]
    ended = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if ended.returncode:
        cause = ended.stderr.strip().rpartition("\n")[2]
        raise CommandError(f"under {name} the program failed: {cause}")
    report = json.loads(ended.stdout.splitlines()[-1])
    for sync in report["syncs"]:
        if not sync["before"] > 0:
            raise CommandError("a step left the logits unchanged, so a sync would prove nothing")
        if sync["after"] != 0:
            raise CommandError(f"under {name} a rollout's logits are off by {sync['after']}")
    return report


def _print(model: str, reports: dict[str, Any]) -> None:
    sizes, ours = reports[_OURS]["sizes"], reports[_OURS]["syncs"]
    table = terminal.table(
        f"{model}: {len(sizes)} tensors, {format_bytes(sum(sizes))}, to 2 rollout actors",
        started_by="left",
        cold="right",
        warm="right",
        vs_tensorway="right",
        logit_gap_before="right",
        after="right",
    )

    def warm(syncs: list[Any]) -> float:
        return float(statistics.median(sync["seconds"] for sync in syncs[1:]))

    for name, report in reports.items():
        syncs = report["syncs"]
        table.add_row(
            name,
            format_seconds(syncs[0]["seconds"]),
            format_seconds(warm(syncs)),
            f"{significant(warm(syncs) / warm(ours))}x",
            f"{min(sync['before'] for sync in syncs):.2g}",
            f"{max(sync['after'] for sync in syncs):.2g}",
            style="bold" if name == _OURS else None,
        )
    console = terminal.console()
    console.print(table)
    console.print(
        f"Each row is one run of the same plain Ray program, {_PROGRAM}. "
        f"Its {len(ours)} AdamW steps took the loss from {ours[0]['loss']:.3f} to "
        f"{ours[-1]['loss']:.3f}. Both rollouts' logits differed from the trainer's before every "
        "sync, and equal them exactly after it.",
        "A time runs from the driver's call until both rollouts have loaded the weights into their "
        "models. Cold is the first sync, and warm the median of the others.",
        f"Zero-copy is Ray at its best, with {_ZERO_COPY}=1. Its readers share one copy, so one "
        "that writes to it corrupts the others'. Under Tensorway each may write to its own.",
        "`tensorway bench objects` also measures many small tensors, and two hosts.",
        sep="\n",
    )
