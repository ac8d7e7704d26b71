"""A trainer's weights go into the parameters of two other Ray actors."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorway.cli._common.errors import CommandError, one_line, why_missing
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._endpoints import COPIES, DISTINCT
from tensorway_bench._harness._results import Result, Skipped
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._sync._targets import Beside

_WORK = "distilgpt2 to 2 actors"

TARGETS = tuple(Beside(_WORK, peer, "nixl", 2.5) for peer in DISTINCT)


def run(plan: Plan) -> Iterator[Result]:
    peers = []
    for peer in (peer for peer in plan.peers if peer in (*COPIES, "nixl")):
        if reason := why_missing("bench", "ray", "torch", *["nixl"] * (peer == "nixl")):
            yield Skipped(peer, reason)
        else:
            peers.append(peer)
    if not peers:
        return
    from ray.exceptions import RayError

    from tensorway.cli._common.local_ray import local_ray

    plan.say("starting Ray")
    with local_ray():
        if ours := [peer for peer in peers if peer in COPIES]:
            yield from _run_round(plan, ours)
        # NIXL's threads poll even when it is idle, so its actors live only in a round of their own.
        if "nixl" in peers:
            try:
                yield from _run_round(plan, ["nixl"])
            except RayError as error:
                yield Skipped("nixl", f"does not work here: {one_line(error)}")


def _run_round(plan: Plan, peers: list[str]) -> list[Result]:
    import ray

    from tensorway.cli._common.local_ray import result, start_actor
    from tensorway_bench._suites._sync._actors import NixlRank, Rank

    plan.say(f"{_WORK}, {' and '.join(peers)}")
    nixl, seeds = peers == ["nixl"], itertools.count()
    actors = [start_actor(NixlRank if nixl else Rank, direct=nixl, env={}) for _ in range(3)]
    trainer, *replicas = actors

    def turn(peer: str) -> list[float]:
        """From the driver's first call until it hears that both replicas have the weights."""
        seed = next(seeds)
        result(trainer.step.remote(seed))
        start = time.perf_counter()
        offer: Any = trainer.offer.remote(COPIES.get(peer))
        result([replica.load.remote(offer) for replica in replicas])
        seconds = time.perf_counter() - start
        if wrong := [why for why in result([r.fault.remote(seed) for r in replicas]) if why]:
            raise CommandError(wrong[0])
        return [seconds]

    try:
        case = Case(result([actor.nbytes.remote() for actor in actors])[0])
        contenders = [
            Contender(peer, "warm", partial(turn, peer), lambda: result(replicas[0].path.remote()))
            for peer in peers
        ]
        timings = take_turns(1, case, contenders, plan.repeats)
        return [dataclasses.replace(timing, work=_WORK) for timing in timings]
    finally:
        for actor in actors:
            ray.kill(actor)
