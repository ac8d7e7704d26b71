"""Whole programs on the backend of TransferQueue: its own tests and benchmark, and our example."""

import csv
import importlib.metadata
import runpy
from pathlib import Path

import pytest
import torch
from test_commands import bench, python

from tensorway.cli._bench._suites._store._rows import Field
from tensorway.cli._errors import CommandError

HERE = Path(__file__).parent


def installed(path):
    return importlib.metadata.distribution("TransferQueue").locate_file(path)


def test_transfer_queues_own_end_to_end_tests_pass(cluster, tmp_path):
    names = "kv_interface_e2e", "e2e_lifecycle_consistency", "checkpoint_e2e"
    files = [installed(f"tests/e2e/test_{name}.py") for name in names]
    (tmp_path / "pytest.ini").touch()
    options = "-q", "-c", tmp_path / "pytest.ini", "-p", "queue_plugin", "-p", "no:cacheprovider"
    env = {"RAY_ADDRESS": cluster, "PYTHONPATH": str(HERE), "TQ_TEST_BACKEND": "Tensorway"}
    assert "75 passed, 5 deselected" in python("-m", "pytest", *options, *files, **env)


def test_transfer_queues_perftest_runs_with_one_import_on_the_driver(cluster, tmp_path):
    """Its actors are the first to call `tq.init`. Only its pauses are cut short."""
    config, results = tmp_path / "config.yaml", tmp_path / "results.csv"
    config.write_text("backend: {storage_backend: Tensorway}")
    program = (
        "import runpy, sys, time, tensorway.transfer_queue\n"
        "time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.05))\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    python(
        *("-c", program, installed("scripts/performance_test/perftest.py")),
        *(f"--backend_config={config}", f"--output_csv={results}", "--use_complex_case"),
        *("--global_batch_size=64", "--num_test_iterations=2"),
        f"--head_node_ip={cluster.rpartition(':')[0]}",
        RAY_ADDRESS=cluster,
    )
    rows = csv.DictReader(results.read_text().splitlines())
    assert [row["backend"] for row in rows] == ["Tensorway"] * 2


def test_the_grpo_example_learns_to_count(cluster):
    rewards = runpy.run_path(str(HERE.parent / "examples" / "grpo.py"))["main"]()
    assert rewards[0] < 0.2 and rewards[-1] > 0.9


def test_the_bench_runs_our_ways_and_64_clients_lose_nothing(sealed, tmp_path):
    peers = ["tensorway", "rdt", "get", "store", "by_key", "merged"]
    _, report = bench(tmp_path, "store", f"--peers={','.join(peers)},fields,crowd")
    suite = report["suites"]["store"]
    assert {timing["peer"] for timing in suite["timings"]} > {*peers, "32 ragged"}
    (crowd,) = (reading for reading in suite["readings"] if reading["peer"] == "crowd")
    assert crowd["source"] == crowd["reader"] == 0


def test_the_benchs_check_notices_a_stale_a_misplaced_and_a_changed_row():
    field = Field(1000, 4, seed=1, ragged=True)
    batch = field.fill(torch.empty(4000, dtype=torch.uint8), range(4))
    field.check(batch, range(4))
    changed = [row.clone() for row in batch.unbind()]
    changed[3][-1] += 1
    stale = Field(1000, 4, seed=2, ragged=True).fill(torch.empty(4000, dtype=torch.uint8), range(4))
    for wrong, rows in (stale, range(4)), (batch, [1, 0, 2, 3]), (changed, range(4)):
        with pytest.raises(CommandError, match="wrong result"):
            field.check(wrong, rows)
