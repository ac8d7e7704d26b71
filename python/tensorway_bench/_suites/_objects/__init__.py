"""Ray programs that do not name Tensorway, run with it and without."""

from collections.abc import Iterator

from tensorway_bench._harness._case import cases
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Ceiling, Speed
from tensorway_bench._suites._objects._names import ARRAY, EMPTY, FAN_OUT, PEERS, WIRE

_SMALL, _LARGE, _MANY = cases("1KiB", "256MiB", "2048x32KiB")
_BEST = ("zero_copy_store",)


def _run_hops(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._objects import _run

    return _run.hops(plan)


def _run_libraries(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._objects import _run

    return _run.libraries(plan)


SUITE = Suite(
    name="objects",
    summary="ordinary Ray values, with tensorway run and without",
    peers=PEERS,
    sizes=cases("1KiB", "1MiB", "16MiB", "256MiB", "2048x32KiB"),
    quick_sizes=cases("1KiB", "16MiB", "64x32KiB"),
    targets=(
        Speed(1, _LARGE, "tensorway", _BEST, 1.2),
        Speed(1, _MANY, "tensorway", _BEST, 3),
        Speed(2, _LARGE, "tensorway", _BEST, 3),
        Speed(2, _LARGE, "tensorway", _BEST, 3, work=ARRAY),
        Speed(2, _LARGE, "tensorway", _BEST, 3, work=FAN_OUT),
        Ceiling(WIRE, "ratio", 1.05),
        Speed(1, _SMALL, "tensorway", _BEST, 1.05, as_time=True),
        Speed(1, _SMALL, "tensorway", _BEST, 1.05, as_time=True, work=ARRAY),
        Speed(1, _SMALL, "tensorway", _BEST, 1.05, as_time=True, work=EMPTY),
    ),
    run=_run_hops,
    needs=("ray", "torch"),
)

LIBRARIES = Suite(
    name="libraries",
    summary="Ray Data, Train, Serve and RLlib, with tensorway run and without",
    peers=PEERS,
    sizes=cases("64MiB"),
    quick_sizes=cases("4MiB"),
    targets=(),
    run=_run_libraries,
    needs=("ray", "torch", "pyarrow", "fastapi", "gymnasium"),
)
