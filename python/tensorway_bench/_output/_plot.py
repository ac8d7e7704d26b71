"""Timings as a picture: a panel for each suite and number of hosts, and a row for each value."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import format_seconds
from tensorway_bench._harness._results import Timing, heading
from tensorway_bench._harness._suite import Outcome
from tensorway_bench._output._machine import Machine

_ROW_INCHES = 0.55
_MARGIN_INCHES = 1.2


def write(path: Path, machine: Machine, outcomes: Sequence[Outcome]) -> None:
    panels: dict[str, list[Timing]] = {}
    for outcome in outcomes:
        for result in outcome.results:
            if isinstance(result, Timing):
                panels.setdefault(heading(outcome.suite.name, result), []).append(result)
    if not panels:
        raise CommandError(f"{path} was not written: this run has no timings to draw")

    peers = dict.fromkeys(timing.peer for timings in panels.values() for timing in timings)
    colours = {peer: f"C{number}" for number, peer in enumerate(peers)}
    heights = [
        _MARGIN_INCHES + _ROW_INCHES * len({timing.case for timing in timings})
        for timings in panels.values()
    ]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(str(machine), fontsize="medium")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, timings) in zip(column, panels.items(), strict=True):
        _draw(axes, title, timings, colours)
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, title: str, timings: list[Timing], colours: dict[str, str]) -> None:
    cases = list(dict.fromkeys(timing.case for timing in timings))
    peers = list(dict.fromkeys(timing.peer for timing in timings))
    for timing in timings:
        row = cases.index(timing.case) + 0.8 * ((peers.index(timing.peer) + 0.5) / len(peers) - 0.5)
        colour = colours[timing.peer]
        warm = timing.state == "warm"
        axes.plot(timing.p50, row, "o", color=colour, markerfacecolor=colour if warm else "none")
        if warm:
            axes.hlines(row, timing.p50, timing.p99, color=colour, linewidth=1)
    for row in range(0, len(cases), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)

    axes.set_title(title, loc="left")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
    axes.set_xlabel("median time (filled: warm, with a line to p99; hollow: cold)")
    axes.set_yticks(range(len(cases)), [str(case) for case in cases])
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.grid(axis="x", color="0.85")
    keys = [Line2D([], [], marker="o", linestyle="", color=colours[peer]) for peer in peers]
    axes.legend(keys, peers, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
