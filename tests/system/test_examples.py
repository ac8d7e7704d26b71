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


@pytest.mark.parametrize(
    ("page", "words"), [("README.md", ["-m", "tensorway", "run"]), ("docs/ray.md", [])]
)
@pytest.mark.slow
def test_the_first_example_of_a_page_runs(cluster, tmp_path, page, words):
    text = (ROOT / page).read_text()
    (tmp_path / "example.py").write_text(re.search("```python\n(.*?)```", text, re.DOTALL)[1])
    printed = python(*words, tmp_path / "example.py", RAY_ADDRESS=cluster).split()
    assert "True" in printed and "False" not in printed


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
