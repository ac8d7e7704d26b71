"""Tensors from one process's device to another's, beside torch's IPC and the device's limits."""

from collections.abc import Iterator

from tensorway.cli._common.units import GIB
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed


def _run(plan: Plan) -> Iterator[Result]:
    from tensorway_bench._suites._device import _measure

    return _measure.run(plan)


SUITE = Suite(
    name="device",
    summary="tw.get between GPUs: by the best path (tensorway) and through the host (staged)",
    peers=("tensorway", "staged", "torch_ipc", "object_store", "device_copy", "pinned_copy"),
    sizes=cases("1KiB", "32MiB", "1GiB", "2048x32KiB"),
    quick_sizes=cases("4MiB", "64x32KiB"),
    targets=(
        Speed(1, Case(GIB), "tensorway", ("device_copy",), 0.8),
        Speed(1, Case(GIB), "staged", ("pinned_copy",), 0.8),
    ),
    run=_run,
    needs=("torch",),
)
