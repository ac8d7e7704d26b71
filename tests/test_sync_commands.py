"""The example of weight sync, and its benchmark."""

import re
import runpy
from pathlib import Path

import pytest
from test_commands import bench

from tensorway.cli._bench._suites._sync._matrices import Boxes
from tensorway.cli._demo._model import locate
from tensorway.cli._errors import CommandError


def test_the_example_keeps_replicas_that_come_and_go_in_step_with_fsdp(cluster, capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "weight_sync.py"))
    example["main"](str(locate("distilbert/distilgpt2", pytest.fail)))
    lines = re.findall(r"version (\d): .* logits: (\w+) \S+, (\w+)", capsys.readouterr().out)
    assert lines == [("0", "whole", "parallel"), *((n, "parallel", "late") for n in "12")]


def test_the_bench_finds_that_bytes_move_once_and_buckets_bound_memory(hosts, tmp_path):
    remotes = [f"--remote=ip netns exec h{host}" for host in (2, 3)]
    peers = "--peers=reshard,planner,stream,relay"
    _, report = bench(tmp_path, "sync", peers, *remotes, "--address=198.18.0.1")
    suite = report["suites"]["sync"]
    measured = {verdict["measure"]: verdict["measured"] for verdict in suite["targets"]}
    assert 1 < measured["bytes on the wire / needed"] < 1.02
    assert 1 < measured["extra memory / bucket"] < 3
    assert measured["most bytes sent / value"] > 1
    assert {"plan over 16 ranks", "fan-out"} < {timing["work"] for timing in suite["timings"]}


def test_the_benchs_check_notices_stale_bytes_and_another_ranks():
    ours, theirs = (Boxes(2, (9, 64), "columns", rank, 2) for rank in range(2))
    ours.fill(seed=1)
    ours.check(seed=1)
    theirs.arrays = ours.arrays
    for boxes, seed in (ours, 2), (theirs, 1):
        with pytest.raises(CommandError, match="wrong result"):
            boxes.check(seed)
