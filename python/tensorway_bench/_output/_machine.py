"""The hardware and software that a figure was measured on."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import tensorway as tw
from tensorway.cli._common.units import format_bytes


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    memory_bytes: int
    kernel: str
    huge_pages: str
    versions: dict[str, str]

    def __str__(self) -> str:
        return (
            f"{self.cpu}, {self.cores} cores, {format_bytes(self.memory_bytes)}, "
            f"Linux {self.kernel}, huge pages: {self.huge_pages}"
        )


def describe_machine() -> Machine:
    versions = {"tensorway": tw.__version__, "python": platform.python_version()}
    for package in ("numpy", "torch", "ray", "nixl"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Machine(
        cpu=_find("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        kernel=platform.release(),
        huge_pages=_find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "never",
        versions=versions,
    )


def _find(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None
