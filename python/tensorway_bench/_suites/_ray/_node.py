"""A Ray node that lives as long as the `Process` that holds it."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from tensorway.cli._common.errors import CommandError

_STOP_SECONDS = 1  # Enough to tell the head, while an orderly stop takes half a minute.


class Node:
    def __init__(self) -> None:
        self._ray: subprocess.Popen[bytes] | None = None

    def join(self, head: str, address: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - it lives until `close`
        command = [sys.executable, "-Pm", "ray.scripts.scripts", "start", "--block"]
        self._ray = subprocess.Popen(
            [*command, f"--address={head}", f"--node-ip-address={address}"],
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def check(self) -> None:
        """Raises if the node has stopped."""
        if self._ray and self._ray.poll() is not None:
            self._log.seek(0)
            last_words = self._log.read().strip().rpartition("\n")[2]
            raise CommandError(f"another Ray node stopped: {last_words}")

    def close(self) -> None:
        """Ends this node's processes alone; `ray stop` would end every Ray on the host."""
        if self._ray is None:
            return
        self._ray.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._ray.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._ray.pid, signal.SIGKILL)
        self._log.close()
