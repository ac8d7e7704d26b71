"""What a process holds and spends, as the kernel counts it.

Each function runs through `Process.call`, and ignores the object that it is handed.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorway.cli._common.units import KIB


@dataclass(frozen=True)
class Usage:
    """`held` and `peak` count resident memory, page tables, and memfd pages not yet mapped in."""

    held: int
    peak: int
    shared: int
    descriptors: int


def usage(_: object) -> Usage:
    status = {
        fields[0].rstrip(":"): int(fields[1]) * KIB
        for fields in map(str.split, Path("/proc/self/status").read_text().splitlines())
        if fields[-1] == "kB"
    }
    descriptors = list(Path("/proc/self/fd").iterdir())
    segments = {}
    for descriptor in descriptors:
        with suppress(FileNotFoundError):  # The listing's own descriptor is closed by now.
            if os.readlink(descriptor).startswith("/memfd:"):
                segment = descriptor.stat()
                segments[segment.st_ino] = segment.st_blocks * 512
    shared = max(status["RssShmem"], sum(segments.values()))
    beside_rss = status["VmPTE"] + shared - status["RssShmem"]
    return Usage(
        status["VmRSS"] + beside_rss, status["VmHWM"] + beside_rss, shared, len(descriptors)
    )


def idle_cores(_: object, seconds: float) -> float:
    """The share of one core that all threads use while this one sleeps."""
    start = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - start) / seconds


def received_on(interface: str) -> int:
    """The bytes that this host has received there, with their headers. Call this one directly."""
    rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return next(int(counts.split()[0]) for name, counts in rows if name.strip() == interface)
