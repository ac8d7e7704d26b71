"""Starting vLLM takes many seconds, so the tests share a process that loads models in turn."""

import contextlib

import pytest

from support.vllm_engines import Engine, make_model


@pytest.fixture(scope="package")
def newest(hosts):
    """On host 2, so that a test's weights reach it over TCP."""
    with contextlib.closing(Engine(host=2)) as engine:
        yield engine


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Gives the folder of a checkpoint of `make_model(kind)`, with seed 0."""
    root = tmp_path_factory.mktemp("models")

    def folder(kind="llama"):
        if not (root / kind).exists():
            make_model(kind).save_pretrained(root / kind)
        return root / kind

    return folder
