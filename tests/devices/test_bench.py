"""`tensorway bench --device`."""

import json
import os
import subprocess
import sys

import pytest

from support import TESTS
from support.device_fixtures import has_gpu

# Gives the double to the benchmark's own processes and to Ray's workers, before they run.
INSTALL_DOUBLE = """
import pathlib, sys
if any("_harness._serve" in word or "default_worker" in word for word in sys.orig_argv[1:3]):
    if not any("setup_worker" in word for word in sys.orig_argv):
        from support import devices
        devices.install(pathlib.Path({library!r}))
"""


def bench(tmp_path, *arguments, **env):
    """The note of each peer's warm turns, and the names of the peers that were skipped."""
    file = tmp_path / "bench.json"
    command = [sys.executable, "-m", "tensorway", "bench", "--repeats=1", "--json", file]
    subprocess.run([*command, *arguments], env=os.environ | env, check=True)
    suite = json.loads(file.read_text())["suites"]["device"]
    notes = {one["peer"]: one["note"] for one in suite["timings"] if one["state"] == "warm"}
    return notes, [one["peer"] for one in suite["skipped"]]


@pytest.mark.slow
def test_every_peer_takes_its_turn_on_the_double(sealed, doubles, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        INSTALL_DOUBLE.format(library=str(doubles / "libcuda.so.1"))
    )
    path = f"{tmp_path}:{TESTS}"
    notes, skipped = bench(tmp_path, "--device=toy", "--sizes=2x1MiB", PYTHONPATH=path)
    assert (notes.pop("tensorway"), notes.pop("staged")) == ("ipc", "shm")
    assert (list(notes), skipped) == (["object_store", "device_copy", "pinned_copy"], ["torch_ipc"])


@pytest.mark.slow
def test_a_device_that_is_not_there_is_named():
    command = [sys.executable, "-m", "tensorway", "bench", "--device=cuda:99"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "tensorway: torch cannot use cuda:99: " in done.stderr


@pytest.mark.gpu
def test_torchs_ipc_takes_its_turn_on_a_gpu(tmp_path):
    if not has_gpu():
        pytest.skip("needs a CUDA GPU")
    pytest.importorskip("rich")
    notes, _ = bench(tmp_path, "--device=cuda", "--quick", "--peers=tensorway,torch_ipc")
    assert list(notes) == ["tensorway", "torch_ipc"]
