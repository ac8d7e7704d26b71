"""Runs the chosen suites one after another, and hands their results to each kind of output."""

from collections.abc import Sequence
from pathlib import Path

from tensorway.cli._common import terminal
from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._results import Skipped
from tensorway_bench._harness._suite import Options, Outcome, Suite
from tensorway_bench._output import _json, _tables
from tensorway_bench._output._machine import describe_machine


def run(suites: Sequence[Suite], options: Options, *, json: Path | None, plot: Path | None) -> None:
    machine = describe_machine()
    outcomes: list[Outcome] = []
    for suite in suites:
        outcomes.append(_run_suite(suite, options))
        _tables.print_results(outcomes[-1])
        if json:  # After every suite, so that a later failure does not lose this one.
            _json.write(json, machine, options, outcomes)
    if not any(outcome.results for outcome in outcomes):
        raise CommandError("none of these peers runs on this number of hosts")
    _tables.print_verdicts(outcomes, machine)
    if plot:
        from tensorway_bench._output import _plot

        _plot.write(plot, machine, outcomes)


def _run_suite(suite: Suite, options: Options) -> Outcome:
    with terminal.progress() as say:
        plan = suite.plan(options, say)
        if reason := why_missing("bench", *suite.needs):
            return Outcome(suite, [Skipped(peer, reason) for peer in plan.peers])
        try:
            return Outcome(suite, list(suite.run(plan)))
        except MemoryError as error:
            raise CommandError(f"{suite.name}: out of memory; choose smaller --sizes") from error
