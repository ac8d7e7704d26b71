"""Hands this process's counters and memory to Ray's metrics."""

import atexit
import os
import threading
from typing import Any

from tensorway import _stats
from tensorway._compat.ray import runtime

_INTERVAL = 2
"""Seconds. Ray itself reports every ten."""

_COUNTERS = {
    "transfers": ("tensorway_transfers", "Transfers to this process, with those that failed."),
    "nbytes": ("tensorway_bytes", "The bytes of the transfers that succeeded."),
    "seconds": ("tensorway_seconds", "The time that transfers took."),
    "errors": ("tensorway_errors", "Transfers that failed."),
    "fallbacks": ("tensorway_fallbacks", "Transfers that could not take a better path."),
    "collective_nbytes": ("tensorway_collective_bytes", "The bytes that groups have received."),
}
_GAUGES = {
    "values": ("tensorway_live_values", "Values that have been put and not released."),
    "value_bytes": ("tensorway_live_bytes", "The size of the live values."),
    "pool_used": ("tensorway_pool_used_bytes", "The memory of copied values and results."),
    "pool_reserved": ("tensorway_pool_reserved_bytes", "The pool's memory, in use or kept warm."),
    "pool_limit": ("tensorway_pool_limit_bytes", "The most memory that the pool may take."),
    "mapped": ("tensorway_mapped_bytes", "Results that map their source's memory."),
    "kept": ("tensorway_kept_bytes", "Released values that readers still map."),
    "store_values": ("tensorway_store_values", "The values in this process's units of stores."),
    "store_used": ("tensorway_store_used_bytes", "The memory that those units use."),
    "store_capacity": ("tensorway_store_capacity_bytes", "The most that those units may use."),
    "store_spilled": ("tensorway_store_spilled_bytes", "What those units have on disk."),
}


class _Exporter:
    """Polls, so that a transfer pays nothing for it."""

    def __init__(self) -> None:
        self._counters: dict[str, Any] = {}
        self._gauges: dict[str, Any] = {}
        self._exported: dict[tuple[str, str], float] = {}
        self._pid, self._stopping = os.getpid(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorway-metrics", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            with runtime.connection() as worker:
                if worker:
                    self._export()

    def _export(self) -> None:
        from ray.util.metrics import Counter, Gauge

        for field, level in vars(_stats.memory()).items():
            if level and field not in self._gauges:
                self._gauges[field] = Gauge(*_GAUGES[field])
            # Ray forgets a gauge that has not been set since its last report.
            if field in self._gauges:
                self._gauges[field].set(level)
        for path, sums in _stats.counters().items():
            for field in _COUNTERS:
                total = getattr(sums, field)
                if (more := total - self._exported.get((path, field), 0)) > 0:
                    if field not in self._counters:
                        self._counters[field] = Counter(*_COUNTERS[field], tag_keys=("path",))
                    self._counters[field].inc(more, {"path": path})
                    self._exported[path, field] = total

    def stop(self) -> None:
        """Python must not end while the thread is inside Ray's own code."""
        if os.getpid() == self._pid:
            self._stopping.set()
            self._thread.join(5)


def start() -> None:
    atexit.register(_Exporter().stop)
