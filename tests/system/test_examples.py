"""The programs in `examples`, and the one in the README."""

import re
import runpy

import pytest

from support import ROOT
from support.commands import python
from tensorway.cli._demo._model import locate


@pytest.mark.parametrize("name", ["data_parallel", "tensor_parallel"])
@pytest.mark.slow
def test_the_example_agrees_with_one_process(cluster, name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    assert "have the same bits" in capsys.readouterr().out


def test_the_readmes_example_runs(cluster, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "example.py").write_text(re.search("```python\n(.*?)```", readme, re.DOTALL)[1])
    assert "True" in python(tmp_path / "example.py", RAY_ADDRESS=cluster).splitlines()


@pytest.mark.slow
def test_the_example_keeps_replicas_that_come_and_go_in_step_with_fsdp(cluster, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "weight_sync.py"))
    example["main"](str(locate("distilbert/distilgpt2", pytest.fail)))
    lines = re.findall(r"version (\d): .* logits: (\w+) \S+, (\w+)", capsys.readouterr().out)
    assert lines == [("0", "whole", "parallel"), *((n, "parallel", "late") for n in "12")]


@pytest.mark.slow
def test_the_grpo_example_learns_to_count(cluster):
    rewards = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["main"]()
    assert rewards[0] < 0.2 and rewards[-1] > 0.9
