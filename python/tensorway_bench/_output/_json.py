"""Results for programs, in seconds and bytes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorway_bench._harness._results import Reading, Skipped, Timing
from tensorway_bench._harness._suite import Options, Outcome
from tensorway_bench._output._machine import Machine

_FORMAT = 2
"""Format 1 has the same fields. In its get, memory, ray and sync suites, "tensorway" lent."""


def write(path: Path, machine: Machine, options: Options, outcomes: Sequence[Outcome]) -> None:
    report = {
        "format": _FORMAT,
        "machine": asdict(machine),
        "repeats": options.repeats,
        "suites": {outcome.suite.name: _suite(outcome) for outcome in outcomes},
    }
    path.write_text(json.dumps(report, indent=1) + "\n")


def _suite(outcome: Outcome) -> dict[str, list[dict[str, Any]]]:
    results = outcome.results
    return {
        "timings": [_timing(result) for result in results if isinstance(result, Timing)],
        "readings": [_reading(result) for result in results if isinstance(result, Reading)],
        "skipped": [asdict(result) for result in results if isinstance(result, Skipped)],
        "targets": [asdict(verdict) for verdict in outcome.verdicts],
    }


def _work(result: Timing | Reading) -> dict[str, Any]:
    return {
        "hosts": result.hosts,
        "case": str(result.case),
        "tensors": result.case.count,
        "bytes": result.case.nbytes,
        "peer": result.peer,
    }


def _timing(timing: Timing) -> dict[str, Any]:
    return _work(timing) | {
        "work": timing.work,
        "state": timing.state,
        "note": timing.note,
        "p50": timing.p50,
        "p99": timing.p99,
        "bytes_per_second": timing.bytes_per_second,
        "bus_bytes_per_second": timing.bus_bytes_per_second,
        "seconds": timing.seconds,
    }


def _reading(reading: Reading) -> dict[str, Any]:
    return _work(reading) | {
        "quantity": reading.quantity,
        "unit": reading.unit,
        "source": reading.source,
        "reader": reading.reader,
    }
