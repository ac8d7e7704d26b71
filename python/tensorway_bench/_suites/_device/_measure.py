"""Runs the device suite: the ends stay up, and the peers take turns at each case."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link, host_count, start_reader, start_source
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Result, Skipped, hosts_in_words
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._device._endpoints import Reader, Source

Ends = tuple[Process[Source], Process[Reader]]
ContenderFactory = Callable[[Case], Iterator[Contender]]
"""Prepares for a case, and gives those that take turns at it."""


def run(plan: Plan) -> Iterator[Result]:
    for link in plan.layouts:
        with ExitStack() as stack:
            try:
                ends = _start(plan, link, stack, staged=False)
            except CommandError as error:
                if plan.device:
                    raise
                yield from (Skipped(peer, str(error)) for peer in plan.peers)
                return
            entries = list(_contender_factories(plan, link, ends, stack))
            yield from (entry for entry in entries if isinstance(entry, Skipped))
            for case in plan.cases:
                plan.say(f"{hosts_in_words(host_count(link))}, {case}")
                _prepare(ends, case)
                contenders = [one for entry in entries if callable(entry) for one in entry(case)]
                yield from take_turns(host_count(link), case, contenders, plan.repeats)


def _start(plan: Plan, link: Link | None, stack: ExitStack, staged: bool) -> Ends:
    device = plan.device or "cuda"
    source = stack.enter_context(start_source(link, partial(Source, device, staged)))
    return source, stack.enter_context(start_reader(link, partial(Reader, device, staged)))


def _prepare(ends: Ends, case: Case) -> None:
    # The reader first: it closes what it has opened of the source's memory.
    ends[1].call(Reader.prepare, case)
    ends[0].call(Source.prepare, case)


def _contender_factories(
    plan: Plan, link: Link | None, ends: Ends, stack: ExitStack
) -> Iterator[ContenderFactory | Skipped]:
    source, reader = ends

    def simple(peer: str, turn: Callable[[], float]) -> ContenderFactory:
        return lambda _: iter([Contender(peer, "warm", lambda: [turn()])])

    def torch_ipc() -> float:
        seed = source.call(Source.refill)
        return reader.call(Reader.open, source.call(Source.share), seed)

    for peer in plan.peers:
        if peer == "tensorway":
            yield lambda _: _gets("tensorway", ends)
        elif peer == "staged":
            yield partial(_staged, _start(plan, link, stack, staged=True))
        elif peer == "pinned_copy":
            yield simple(peer, partial(reader.call, Reader.pinned_copy))
        elif link:
            continue
        elif peer == "device_copy":
            yield simple(peer, partial(reader.call, Reader.device_copy))
        elif peer == "torch_ipc":
            is_cuda = reader.call(Reader.kind) == "cuda"
            yield simple(peer, torch_ipc) if is_cuda else Skipped(peer, "is for CUDA only")
        elif reason := why_missing("ray", "ray"):
            yield Skipped(peer, reason)
        else:
            yield _object_store(plan.device or "cuda", stack)


def _staged(ends: Ends, case: Case) -> Iterator[Contender]:
    _prepare(ends, case)
    return _gets("staged", ends)


def _gets(peer: str, ends: Ends) -> Iterator[Contender]:
    source, reader = ends

    def turn(gets: int) -> list[float]:
        seed, ref = source.call(Source.refill), source.call(Source.lend)
        seconds = [reader.call(Reader.get, ref, seed) for _ in range(gets)]
        ref.release()
        return seconds[-1:]

    yield Contender(peer, "warm", partial(turn, 2), partial(reader.call, Reader.path))
    yield Contender(peer, "cold", partial(turn, 1), lambda: "a value's first get")


def _object_store(device: str, stack: ExitStack) -> ContenderFactory:
    """At its best: one array from pinned memory, which the reader maps and does not unpickle."""
    from tensorway.cli._common.local_ray import local_ray, result, start_actor

    stack.enter_context(local_ray())
    env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    actors: list[Any] = [
        start_actor(end, device, direct=False, env=env) for end in (Source, Reader)
    ]
    source, reader = actors

    def turn() -> list[float]:
        seed, start = result(source.refill.remote()), time.perf_counter()
        result(reader.upload.remote(source.download.remote()))
        seconds = time.perf_counter() - start
        result(reader.check.remote(seed))
        return [seconds]

    def enter(case: Case) -> Iterator[Contender]:
        result([actor.prepare.remote(case) for actor in actors])
        yield Contender("object_store", "warm", turn, lambda: "timed on the driver")

    return enter
