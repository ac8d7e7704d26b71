"""Hands this process's counters to Ray's metrics."""

import atexit
import os
import threading
from typing import Any

import ray

from tensorway import _stats

_INTERVAL = 2
"""Seconds. Ray itself reports every ten."""

_METRICS = {
    "transfers": ("tensorway_transfers", "Transfers to this process, with those that failed."),
    "nbytes": ("tensorway_bytes", "The bytes of the transfers that succeeded."),
    "seconds": ("tensorway_seconds", "The time that transfers took."),
    "errors": ("tensorway_errors", "Transfers that failed."),
    "fallbacks": ("tensorway_fallbacks", "Transfers that could not take a better path."),
}


class _Exporter:
    """Polls, so that a transfer pays nothing for it."""

    def __init__(self) -> None:
        self._counters: dict[str, Any] = {}
        self._exported: dict[tuple[str, str], float] = {}
        self._pid, self._stopping = os.getpid(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorway-metrics", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            if ray.is_initialized():
                self._export()

    def _export(self) -> None:
        for path, sums in _stats.counters().items():
            for field in _METRICS:
                total = getattr(sums, field)
                if (more := total - self._exported.get((path, field), 0)) > 0:
                    self._counter(field).inc(more, {"path": path})
                    self._exported[path, field] = total

    def _counter(self, field: str) -> Any:
        if field not in self._counters:
            from ray.util.metrics import Counter

            self._counters[field] = Counter(*_METRICS[field], tag_keys=("path",))
        return self._counters[field]

    def stop(self) -> None:
        """Python must not end while the thread is inside Ray's own code."""
        if os.getpid() == self._pid:
            self._stopping.set()
            self._thread.join(5)


def start() -> None:
    atexit.register(_Exporter().stop)
