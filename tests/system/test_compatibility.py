"""What has been released keeps working. The files in `recorded` say what that is."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorway as tw
from support import TESTS
from tensorway._plan.unpack import unpack

RECORDED = TESTS / "recorded"
FORMAT_1 = json.loads((RECORDED / "format-1.json").read_text())


def test_public_names_signatures_and_flags_are_as_recorded():
    """To add to them, write what tests/system/surface.py prints to the file. Take nothing away."""
    now = subprocess.check_output([sys.executable, TESTS / "system/surface.py"], text=True)
    assert now.splitlines() == (RECORDED / "surface.txt").read_text().splitlines()


def test_refs_of_format_1_are_refused_with_both_versions():
    for recorded in FORMAT_1["refs"]:
        pickled = bytes.fromhex(recorded["pickle"])
        for read, given in (tw.Ref.from_token, recorded["token"]), (pickle.loads, pickled):
            with pytest.raises(tw.MismatchError, match=r"version 1, and this .* version 2"):
                read(given)


def test_a_value_of_format_1_is_put_together():
    meta, buffers = FORMAT_1["value"]["meta"], FORMAT_1["value"]["buffers"]
    value = unpack(bytes.fromhex(meta), [bytearray.fromhex(buffer) for buffer in buffers])
    grid = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    torch.testing.assert_close(value["transposed"], grid.t(), check_stride=True, rtol=0, atol=0)
    assert value["tied"] is value["transposed"] and value["text"] == "step 7"
    assert type(value["parameter"]) is torch.nn.Parameter and value["parameter"].tolist() == [1.5]
    assert value["sparse"].is_sparse and value["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert [row.tolist() for row in value["jagged"].unbind()] == [[0], [0, 1]]
    assert (value["array"].dtype, value["array"].tolist()) == (np.dtype(">i2"), [1, 2])
