"""Fixtures for processes that have a device."""

import contextlib
import functools
import shutil
import subprocess
import sys

import gear
import pytest
from doubles import driver
from processes import Process

LIBRARIES = {"any device": "libother.so", "cuda double": "libcuda.so.1", "gpu": None}


@functools.cache
def has_gpu():
    """Asked of another process, so that this one never starts CUDA."""
    ask = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return bool(shutil.which("nvidia-smi")) and subprocess.run(ask).returncode == 0


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    """The folder of the stand-in driver's builds."""
    if not driver.header():
        pytest.skip("needs cuda.h, which comes with torch's CUDA builds")
    return driver.build(tmp_path_factory.mktemp("doubles"))


@pytest.fixture(scope="session")
def fitted(request):
    """Gives the process that has this kind of device and this name. Tests share them."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def fitted(kind, name, host=None):
            if kind == "gpu" and not has_gpu():
                pytest.skip("needs a CUDA GPU")
            if host:
                request.getfixturevalue("hosts")
            library = LIBRARIES[kind] and request.getfixturevalue("doubles") / LIBRARIES[kind]
            process = stack.enter_context(contextlib.closing(Process(host)))
            process(gear.fit, library)
            return process

        yield fitted


@pytest.fixture(params=["any device", "cuda double", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture
def source(fitted, kind):
    yield (process := fitted(kind, "source"))
    assert process(gear.breaches) == 0


@pytest.fixture
def reader(fitted, kind):
    yield (process := fitted(kind, "reader"))
    assert process(gear.breaches) == 0
