"""Finds the processes of one node that use Tensorway, and reads their reports.

Each such process has a memfd that says how to reach it, as the core's `peer/status.rs` explains.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tensorway import _native
from tensorway._errors import DeadlineError, Error


class Answer(NamedTuple):
    pid: int
    ancestor: int
    """The process of Ray's that this one is, or descends from."""
    report: str | None = None
    error: str | None = None


def ask_all(ray_pids: Collection[int], timeout: float) -> list[Answer]:
    """Asks all at once, so that any number of frozen processes take one `timeout` together."""
    answers, asked = [], []
    for pid, ancestor in _descendants(ray_pids):
        try:
            if ticket := _ticket(pid):
                asked.append((pid, ancestor, ticket, timeout))
        except PermissionError:
            if pid == ancestor:
                error = "cannot be looked into, since it has other rights than the node's workers"
                answers.append(Answer(pid, ancestor, error=error))
    with ThreadPoolExecutor(len(asked) or 1) as threads:
        return [*answers, *threads.map(lambda arguments: _ask(*arguments), asked)]


def _descendants(ray_pids: Collection[int]) -> Iterator[tuple[int, int]]:
    """Each of Ray's processes and of their descendants, with the nearest that is Ray's."""
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            start, _, rest = Path(f"/proc/{name}/stat").read_bytes().rpartition(b") ")
            state, parent = rest.split()[:2]
            # A driver may have started a raylet, whose workers are not the driver's own children.
            if state != b"Z" and not start.endswith(b"(raylet"):
                parents[int(name)] = int(parent)
    for pid in parents:
        ancestor, seen = pid, set()
        while ancestor in parents and ancestor not in ray_pids and ancestor not in seen:
            seen.add(ancestor)  # Pids that were reused during the listing could form a loop.
            ancestor = parents[ancestor]
        if ancestor in ray_pids:
            yield pid, ancestor


def _ticket(pid: int) -> bytes | None:
    gone = FileNotFoundError, ProcessLookupError
    with contextlib.suppress(*gone), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(*gone):
                if os.readlink(descriptor).startswith(f"/memfd:tensorway-status-{pid} "):
                    return Path(descriptor).read_bytes()
    return None


def _ask(pid: int, ancestor: int, ticket: bytes, timeout: float) -> Answer:
    try:
        return Answer(pid, ancestor, _native.read_status(ticket, timeout))
    except DeadlineError:
        return Answer(pid, ancestor, error=f"no answer in {timeout:g} s; the process may be frozen")
    except Error as error:
        return Answer(pid, ancestor, error=str(error))
