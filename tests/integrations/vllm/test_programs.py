"""The example, with a real model under `vllm serve`, and the benchmark."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest
import torch

import tensorway as tw
from support import ROOT
from support.commands import python
from support.processes import eventually
from support.vllm_engines import WITH_VLLM, end_session
from tensorway.cli._demo._model import locate
from tensorway.vllm import Sender

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

URL = "http://127.0.0.1:18731"


@pytest.fixture
def server(hosts):
    model = locate("HuggingFaceTB/SmolLM2-135M-Instruct", pytest.fail)
    options = "--host 127.0.0.1 --port 18731 --dtype float32 --load-format dummy --max-model-len 64"
    command = [WITH_VLLM, "vllm", "serve", model, *options.split()]
    command += ["--weight-transfer-config", '{"backend": "tensorway"}']
    # vLLM would put even a single worker in one more process.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    popen = subprocess.Popen(command, env=os.environ | env, start_new_session=True)

    def is_up():
        assert popen.poll() is None
        try:
            urllib.request.urlopen(f"{URL}/health").close()
        except OSError:
            return False
        return True

    try:
        eventually(is_up, timeout=600)
        yield
    finally:
        end_session(popen)


@pytest.mark.timeout(1200)
def test_the_server_of_the_grpo_example_has_the_trainers_weights_at_each_step(server):
    launch = (
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 18732"
    )
    options = f"--server {URL} --steps 2 --dtype float32"
    printed = python(*launch.split(), ROOT / "examples" / "grpo_vllm.py", *options.split())
    gaps = [float(gap) for gap in re.findall(r"log-prob gap (\S+)", printed)]
    assert len(gaps) == 2 and max(gaps) < 1e-3, printed
    # With no reward there would be no gradient, and stale weights would pass.
    assert float(re.search(r"reward (\S+),", printed)[1]) > 0, printed
    with urllib.request.urlopen(f"{URL}/weight_info") as response:
        assert json.load(response) == {"weight_version": "2"}

    with pytest.raises(tw.Error, match=r"k_proj\.weight is missing.*still has its old weights"):
        Sender({"model.norm.weight": torch.ones(576)}, URL).send_weights()


def test_the_bench_times_an_update_beside_vllms_own_ways(hosts, tmp_path):
    bench = f"-m tensorway bench vllm --quick --repeats=1 --json {tmp_path / 'bench.json'}"
    subprocess.run([WITH_VLLM, sys.executable, *bench.split()], check=True)
    timings = json.loads((tmp_path / "bench.json").read_text())["suites"]["vllm"]["timings"]
    assert [each["peer"] for each in timings] == [
        "tensorway",
        "reload_file",
        "reload_rpc",
        "inproc",
    ]
