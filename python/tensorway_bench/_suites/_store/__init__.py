"""A batch of keys through TransferQueue's backends, Ray Direct Transport and `tw.Store`."""

from collections.abc import Iterator

from tensorway_bench._harness._case import cases
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._suites._store._names import PEERS
from tensorway_bench._suites._store._targets import TARGETS


def _measure(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._store import _run

    return _run.run(plan)


SUITE = Suite(
    name="store",
    summary="a batch of keys, through TransferQueue, Ray's direct transports and tw.Store",
    peers=PEERS,
    sizes=cases("2048x32KiB", "2048x512KiB", "2048x4MiB", "2048x8MiB"),
    quick_sizes=cases("64x32KiB"),
    targets=TARGETS,
    run=_measure,
    needs=("ray", "safetensors", "torch", "transfer_queue"),
)
