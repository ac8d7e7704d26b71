"""Where output goes: results to stdout, and progress to stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

_UNWRAPPED = 160


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as given, and does not fold tables in a file or a pipe."""
    result = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not result.is_terminal:
        result.width = _UNWRAPPED
    return result


def table(title: str, **columns: Literal["left", "right"]) -> Table:
    result = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for name, justify in columns.items():
        header = name.replace("_per_", "/").replace("_", " ")
        result.add_column(header, justify=justify, overflow="fold")
    return result


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is going on: beside a spinner, or as lines in a log."""
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        yield stderr.print
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Each redraw takes the GIL from the thread that holds the stopwatch, so they are rare.
    with Progress(
        *columns, console=stderr, transient=True, refresh_per_second=2, redirect_stdout=False
    ) as spinner:
        task = spinner.add_task("")
        yield lambda text: spinner.update(task, description=text, refresh=True)
