"""Collectives and edges that a Ray driver submits, beside what Ray itself offers."""

from collections.abc import Iterator

from tensorway_bench._harness._case import cases
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed

GRAPH_ALLREDUCE, GRAPH_EDGE = "graph allreduce", "graph edge"
REF_ALLREDUCE, REF_BROADCAST = "allreduce on refs", "broadcast on refs"

_SMALL, _MEDIUM, _LARGE = cases("1KiB", "16MiB", "64MiB")


def _run(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._driver_ops import _workloads

    return _workloads.run(plan)


SUITE = Suite(
    name="driver",
    summary="float32 collectives on refs and in compiled graphs, timed on the driver",
    peers=(
        "tensorway",
        "tensorway_communicator",
        "cpu_communicator",
        "no_collective",
        "ray_channel",
        "gloo",
        "to_one_host",
    ),
    sizes=(_SMALL, _MEDIUM, _LARGE),
    quick_sizes=cases("1KiB", "1MiB"),
    targets=(
        Speed(1, _SMALL, "tensorway", ("cpu_communicator",), 6, work=GRAPH_ALLREDUCE),
        Speed(1, _SMALL, "tensorway", ("no_collective",), 1.3, as_time=True, work=GRAPH_ALLREDUCE),
        Speed(1, _MEDIUM, "tensorway", ("cpu_communicator",), 20, work=GRAPH_ALLREDUCE),
        Speed(1, _LARGE, "tensorway", ("ray_channel",), 5, work=GRAPH_EDGE),
        Speed(1, _LARGE, "tensorway", ("gloo",), 2, work=REF_ALLREDUCE),
        Speed(5, _LARGE, "tensorway", ("to_one_host",), 1.3, as_time=True, work=REF_BROADCAST),
    ),
    run=_run,
    needs=("ray", "torch"),
)
