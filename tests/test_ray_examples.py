"""The examples of collectives from the driver, and their benchmark."""

import runpy
from pathlib import Path

import pytest
import torch
from test_commands import bench

from tensorway.cli._bench._suites._steered._actor import Rank
from tensorway.cli._errors import CommandError


@pytest.mark.parametrize("name", ["data_parallel", "tensor_parallel"])
def test_the_example_agrees_with_one_process(cluster, name, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"]()
    assert "have the same bits" in capsys.readouterr().out


def test_the_bench_times_graphs_and_refs(sealed, tmp_path):
    _, report = bench(tmp_path, "driver", "--sizes=1KiB", "--peers=tensorway")
    works = [timing["work"] for timing in report["suites"]["driver"]["timings"]]
    assert works == ["graph allreduce", "graph edge", "allreduce on refs"]


def test_the_benchs_check_notices_a_stale_sum_and_a_missing_term():
    ranks = [Rank(0), Rank(1)]
    for rank in ranks:
        rank.prepare(100, [7])
    a, b = (rank.send() for rank in ranks)
    ranks[0].receive(a + b)
    ranks[0].check(100, [7], (0, 1))
    for wrong, seed in (a + b, 8), (a, 7), (torch.cat([(a + b)[:-1], a[-1:]]), 7):
        ranks[0].receive(wrong)
        with pytest.raises(CommandError, match="wrong result"):
            ranks[0].check(100, [seed], (0, 1))
