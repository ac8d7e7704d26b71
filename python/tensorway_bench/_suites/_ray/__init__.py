"""A hop from one Ray actor to another, over Tensorway and each of Ray's own ways."""

from collections.abc import Iterator

from tensorway_bench._harness._case import cases
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed
from tensorway_bench._suites._ray._peers import PEERS

_SMALL, _LARGE, _MANY = cases("1KiB", "256MiB", "2048x32KiB")
_DIRECT = ("gloo", "nixl")
_ZERO_COPY = ("zero_copy_store",)


def _run(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._ray import _hops

    return _hops.run(plan)


SUITE = Suite(
    name="ray",
    summary="one actor's return value as another's argument, timed on the driver",
    peers=(*PEERS, "memcpy"),
    sizes=cases("1KiB", "1MiB", "16MiB", "256MiB", "64x1MiB", "2048x32KiB"),
    quick_sizes=cases("1KiB", "16MiB", "64x32KiB"),
    targets=(
        Speed(1, _LARGE, "tensorway", _DIRECT, 8),
        Speed(1, _LARGE, "tensorway", _ZERO_COPY, 1),
        Speed(1, _MANY, "tensorway", _DIRECT, 6),
        Speed(1, _MANY, "tensorway", _ZERO_COPY, 1.5),
        Speed(1, _SMALL, "tensorway", ("gloo",), 1),
        Speed(2, _LARGE, "tensorway", _DIRECT + _ZERO_COPY, 2.5),
        Speed(2, _MANY, "tensorway", _DIRECT + _ZERO_COPY, 2.5),
    ),
    run=_run,
    needs=("ray", "torch"),
)
