"""`tensorway demo`."""

import re

import pytest

from support import ROOT
from support.commands import python
from tensorway.cli import main


@pytest.mark.slow
def test_the_demo_syncs_a_real_model_exactly(sealed):
    text = python("-m", "tensorway", "demo")
    assert "distilbert/distilgpt2: 76 tensors, 312 MiB" in text
    assert "tensorway" not in (ROOT / "python/tensorway/cli/_demo/program.py").read_text().lower()
    for way in "python", "python, zero-copy", "tensorway run":
        *_, gap_before, gap_after = re.search(f"^ *{way} .*", text, re.MULTILINE)[0].split()
        assert float(gap_before) > 0 == float(gap_after)


def test_the_demo_names_a_folder_that_holds_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 1
    assert (
        capsys.readouterr().err == f"tensorway: {tmp_path} holds no model: it has no config.json\n"
    )
