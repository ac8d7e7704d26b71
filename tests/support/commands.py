"""Runs Python programs, and the benchmark."""

import json
import os
import subprocess
import sys


def python(*arguments, **env):
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def bench(tmp_path, *arguments):
    """What the command printed, and what it wrote as JSON."""
    file = tmp_path / "bench.json"
    text = python("-m", "tensorway", "bench", "--quick", "--repeats=1", "--json", file, *arguments)
    return text, json.loads(file.read_text())
