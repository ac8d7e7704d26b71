"""Whole programs on the backend of TransferQueue: its own tests and its own benchmark."""

import csv
import importlib.metadata

import pytest

from support import TESTS
from support.commands import python


def installed(path):
    return importlib.metadata.distribution("TransferQueue").locate_file(path)


@pytest.mark.slow
def test_transfer_queues_own_end_to_end_tests_pass(cluster, tmp_path):
    names = "kv_interface_e2e", "e2e_lifecycle_consistency", "checkpoint_e2e"
    files = [installed(f"tests/e2e/test_{name}.py") for name in names]
    (tmp_path / "pytest.ini").touch()
    options = (
        "-q",
        "-c",
        tmp_path / "pytest.ini",
        "-p",
        "support.queue_plugin",
        "-p",
        "no:cacheprovider",
    )
    env = {"RAY_ADDRESS": cluster, "PYTHONPATH": str(TESTS), "TQ_TEST_BACKEND": "Tensorway"}
    assert "75 passed, 5 deselected" in python("-m", "pytest", *options, *files, **env)


@pytest.mark.slow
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
