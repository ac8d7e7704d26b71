"""Fixtures for processes that have a device."""

import contextlib
import functools
import shutil
import subprocess
import sys

import pytest

from support import devices
from support.doubles import driver
from support.processes import Process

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
def device_process(request):
    """Gives the process that has this kind of device and this name. Tests share them."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def device_process(kind, name, host=None):
            if kind == "gpu" and not has_gpu():
                pytest.skip("needs a CUDA GPU")
            if host:
                request.getfixturevalue("hosts")
            library = LIBRARIES[kind] and request.getfixturevalue("doubles") / LIBRARIES[kind]
            process = stack.enter_context(contextlib.closing(Process(host)))
            process(devices.install, library)
            return process

        yield device_process


@pytest.fixture(params=["any device", "cuda double", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture
def source(device_process, kind):
    yield (process := device_process(kind, "source"))
    assert process(devices.breaches) == 0


@pytest.fixture
def reader(device_process, kind):
    yield (process := device_process(kind, "reader"))
    assert process(devices.breaches) == 0
