"""Reads a test process's log and its use of memory."""

import logging
import re
from pathlib import Path

from support.processes import eventually, kept


def start_log():
    kept["log"] = []
    handler = logging.Handler()
    handler.emit = lambda record: kept["log"].append((record.levelname, record.getMessage()))
    logging.getLogger("tensorway").addHandler(handler)


def logged(process, level, text):
    """Waits for the messages that hold `text`."""

    def matches():
        return [line for name, line in kept["log"] if name == level and text in line]

    return eventually(lambda: process(matches))


def memory(pid, kind):
    return int(re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10
