"""Runs the parts of the store's suite, and sorts their results into tables."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from unittest import mock

from tensorway_bench._harness._hosts import Link
from tensorway_bench._harness._results import Reading, Result, Skipped, Timing
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._ray._cluster import cluster
from tensorway_bench._suites._store import _direct, _queues, _refs, _units
from tensorway_bench._suites._store import _names as names

# TransferQueue's controller reserves a CPU, and so does each unit of its default backend.
_LEAST_CPUS = 4
_WORKS = (
    *(names.GET, names.PUT, names.FIELDS_GET, names.FIELDS_LOOKUP, names.FIELDS_PUT),
    *(names.REFS, names.ONE_REF, names.PLAIN, names.CAPPED),
)


def run(plan: Plan) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0))
    env = {
        "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": max(cores, _LEAST_CPUS)}),
        "TQ_NUM_THREADS": str(min(cores, 8)),
        "RAY_worker_niceness": "0",  # Or any other program would starve the actors.
    }
    layouts: list[tuple[Link, ...]] = [(link,) if link else () for link in plan.layouts]
    if 3 in plan.host_counts:
        layouts.append(plan.links[:2])
    for links in layouts:
        link = links[0] if links else None
        results = list(_direct.run(plan, link) if len(links) < 2 else ())
        if set(plan.peers) - {*names.DIRECT, *names.EXPERIMENTS}:
            plan.say("starting Ray")
            # Yuanrong writes its logs where it is started.
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
                chdir(folder),
                mock.patch.dict(os.environ, env),
                cluster(*links) as nodes,
            ):
                results += _queues.run(plan, links, nodes)
                results += _refs.run(plan, link, nodes) if len(links) < 2 else ()
        timings = [result for result in results if isinstance(result, Timing)]
        yield from sorted(timings, key=lambda t: (_WORKS.index(t.work), t.case.nbytes))
        yield from (result for result in results if isinstance(result, Reading))
        yield from (result for result in results if isinstance(result, Skipped))
    if 1 in plan.host_counts:
        yield from _units.run(plan)
