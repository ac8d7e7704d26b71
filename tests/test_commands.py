"""`tensorway demo`, `tensorway bench`, and the README's example."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorway.cli import main
from tensorway.cli._bench._case import Case
from tensorway.cli._bench._payload import check, fill
from tensorway.cli._bench._suites._collectives._buffers import BUS_FACTORS, Buffers
from tensorway.cli._errors import CommandError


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


def test_the_readmes_example_runs(cluster, tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (tmp_path / "example.py").write_text(re.search("```python\n(.*?)```", readme, re.DOTALL)[1])
    assert "True" in python(tmp_path / "example.py", RAY_ADDRESS=cluster).splitlines()


def test_the_demo_syncs_a_real_model_exactly(sealed):
    text = python("-m", "tensorway", "demo")
    assert "distilbert/distilgpt2: 76 tensors, 312 MiB" in text and "path: shm" in text
    for transport in "object store", "gloo", "tensorway":
        *_, gap_before, gap_after = re.search(f"^ *{transport} .*", text, re.MULTILINE)[0].split()
        assert float(gap_before) > 0 == float(gap_after)


def test_the_demo_names_a_folder_that_holds_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 1
    assert (
        capsys.readouterr().err == f"tensorway: {tmp_path} holds no model: it has no config.json\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--peers", "pigeon"], "no peer is named 'pigeon'"),
        (["--plot", "bench.txt"], "must end in one of .png"),
        (["--json", "/no/such/folder/bench.json"], "cannot write"),
        (["--hosts", "2"], "one more for each --remote"),
    ],
)
def test_the_bench_refuses_wrong_flags_before_it_measures(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_benchs_check_notices_stale_misplaced_and_changed_bytes():
    case, arrays = Case(3000, 2), [np.empty(3000, np.uint8), np.empty(3000, np.uint8)]
    fill(arrays, seed=1)
    check(arrays, case, seed=1)
    changed = arrays[1].copy()
    changed[-1] ^= 1
    for wrong, seed in (arrays, 2), (arrays[::-1], 1), ([arrays[0], changed], 1), (arrays[:1], 1):
        with pytest.raises(CommandError, match="wrong result"):
            check(wrong, case, seed)


def test_the_bench_measures_gets_and_memory_on_one_host_and_two(hosts, tmp_path):
    remote = "--remote=ip netns exec h2", "--address=198.18.0.1"
    peers = "--peers=tensorway,tensorway_lend,memcpy,memcpy_threads,unix_socket"
    plot = tmp_path / "bench.png"
    text, report = bench(
        tmp_path, "get", "memory", "--sizes=8x1MiB", peers, *remote, "--plot", plot
    )
    warm = [timing for timing in report["suites"]["get"]["timings"] if timing["state"] == "warm"]
    assert {(timing["hosts"], timing["peer"], timing["note"]) for timing in warm} >= {
        (1, "tensorway", "shm"),
        (1, "tensorway_lend", "shm"),
        (1, "memcpy", "1 thread"),
        (2, "tensorway", "tcp"),
        (2, "tensorway_lend", "tcp"),
    }
    readings = report["suites"]["memory"]["readings"]
    growth = [(r["source"], r["reader"]) for r in readings if "descriptor" in r["quantity"]]
    assert growth == [(0, 0)] * 4
    assert "get, 2 hosts" in text and plot.read_bytes().startswith(b"\x89PNG")


def test_the_bench_measures_a_ray_hop_beside_gloo(sealed, tmp_path):
    _, report = bench(tmp_path, "ray", "--sizes=1KiB", "--peers=tensorway,gloo")
    suite = report["suites"]["ray"]
    p50 = {
        timing["peer"]: timing["p50"] for timing in suite["timings"] if timing["state"] == "warm"
    }
    (verdict,) = [verdict for verdict in suite["targets"] if verdict["measured"]]
    assert verdict["measured"] == p50["gloo"] / p50["tensorway"]


def test_the_bench_runs_every_collective_in_every_library(hosts, tmp_path):
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    remote = "--remote=ip netns exec h2", "--address=198.18.0.1"
    ours = ["tensorway", "tensorway_torch", "gloo"]
    peers = f"--peers={','.join(ours)},mpi"
    _, report = bench(tmp_path, "collectives", "--sizes=1KiB", peers, *remote)
    timings = report["suites"]["collectives"]["timings"]
    assert {(timing["hosts"], timing["peer"], timing["work"]) for timing in timings} == {
        (hosts, peer, f"{operation} on 2 ranks")
        for hosts, peer in [(1, "mpi"), *((hosts, peer) for hosts in (1, 2) for peer in ours)]
        for operation in BUS_FACTORS
    }


@pytest.mark.parametrize("operation", BUS_FACTORS)
def test_the_benchs_check_notices_a_collective_that_did_nothing(operation):
    buffers = Buffers(operation, 1024, rank=int(operation == "broadcast"), ranks=2)
    buffers.fill(seed=1)
    with pytest.raises(CommandError, match="wrong result"):
        buffers.check()
