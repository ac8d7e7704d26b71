"""Results for people."""

import itertools
from collections.abc import Sequence
from typing import Literal

from rich.table import Table
from rich.text import Text

from tensorway.cli._common import terminal
from tensorway.cli._common.units import format_bytes, format_seconds, significant
from tensorway_bench._harness._results import Reading, Skipped, Timing, Unit, heading
from tensorway_bench._harness._suite import Outcome
from tensorway_bench._harness._targets import Verdict
from tensorway_bench._output._machine import Machine


def print_results(outcome: Outcome) -> None:
    console = terminal.console()
    measured = [result for result in outcome.results if not isinstance(result, Skipped)]
    for title, group in itertools.groupby(measured, lambda one: heading(outcome.suite.name, one)):
        results = list(group)
        if timings := [result for result in results if isinstance(result, Timing)]:
            console.print(_timings(title, timings))
        if readings := [result for result in results if isinstance(result, Reading)]:
            console.print(_readings(title, readings))
    for result in outcome.results:
        if isinstance(result, Skipped):
            console.print(f"{outcome.suite.name}: skipped {result.peer}: {result.reason}")


def print_verdicts(outcomes: Sequence[Outcome], machine: Machine) -> None:
    table = terminal.table(
        "targets",
        suite="left",
        work="left",
        measure="left",
        measured="right",
        target="right",
        verdict="left",
    )
    for outcome in outcomes:
        for verdict in outcome.verdicts:
            table.add_row(
                outcome.suite.name,
                verdict.work,
                verdict.measure,
                "" if verdict.measured is None else _quantity(verdict.measured, verdict.unit),
                f"{'>=' if verdict.at_least else '<='} {_quantity(verdict.goal, verdict.unit)}",
                _in_words(verdict),
                style="dim" if verdict.measured is None else None,
            )
    console = terminal.console()
    console.print(table)
    console.print(str(machine))
    console.print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))


def _timings(title: str, timings: Sequence[Timing]) -> Table:
    has_bus = any(timing.bus_factor for timing in timings)
    bus: dict[str, Literal["left", "right"]] = {"bus_GB_per_s": "right"} if has_bus else {}
    table = terminal.table(
        title,
        value="left",
        state="left",
        peer="left",
        p50="right",
        p99="right",
        GB_per_s="right",
        **bus,
        runs="right",
        note="left",
    )
    for case, group in itertools.groupby(timings, lambda timing: timing.case):
        for timing in sorted(group, key=lambda timing: timing.state == "cold"):
            rates = (timing.bytes_per_second, timing.bus_bytes_per_second)[: 1 + has_bus]
            table.add_row(
                str(case),
                timing.state,
                timing.peer,
                format_seconds(timing.p50),
                format_seconds(timing.p99),
                *("" if rate is None else significant(rate / 1e9) for rate in rates),
                str(len(timing.seconds)),
                timing.note,
            )
        table.add_section()
    return table


def _readings(title: str, readings: Sequence[Reading]) -> Table:
    table = terminal.table(
        title, value="left", peer="left", quantity="left", source="right", reader="right"
    )
    for reading in readings:
        table.add_row(
            str(reading.case),
            reading.peer,
            reading.quantity,
            _quantity(reading.source, reading.unit),
            _quantity(reading.reader, reading.unit),
        )
    return table


def _quantity(value: float, unit: Unit) -> str:
    match unit:
        case "bytes":
            return format_bytes(value)
        case "count":
            return f"{value:.0f}"
        case "cores":
            return f"{value:.3%}"
        case "ratio":
            return f"{significant(value)}x"
        case "seconds":
            return format_seconds(value)


def _in_words(verdict: Verdict) -> Text:
    if verdict.measured is None:
        return Text("not run")
    if verdict.holds is None:
        return Text(f"open: no {', '.join(verdict.missing)}", "yellow")
    return Text("holds", "green") if verdict.holds else Text("MISSED", "bold red")
