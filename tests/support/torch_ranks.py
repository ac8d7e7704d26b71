"""Processes that act as ranks of torch.distributed. A pytest plug-in, so that files share them."""

import itertools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tensorway as tw
from support.processes import Process
from support.ranks import outcome


def _init(backend, path, rank, size, timeout):
    if torch.__version__ < "2.14":  # It looks for no backends.
        import tensorway.torch  # noqa: F401
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{path}", limit, world_size=size, rank=rank)


def _leave():
    if dist.is_initialized():
        dist.destroy_process_group()


def _checked(function, rank, *args):
    try:
        return function(rank, *args)
    except BaseException:
        if dist.is_initialized():  # Or the others would wait for their deadline.
            dist.distributed_c10d._abort_process_group()
        raise


class World:
    """A default process group. Calling it runs `function(rank, *args)` on every rank."""

    def __init__(self, processes, backend, path, timeout):
        self.processes = processes
        for rank, process in enumerate(processes):
            process.start(_init, backend, path, rank, len(processes), timeout)
        self._results()

    def _results(self):
        results = [outcome(process) for process in self.processes]
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, tw.PeerLostError))
        return results

    def __call__(self, function, *args):
        for rank, process in enumerate(self.processes):
            process.start(_checked, function, rank, *args)
        return self._results()


@pytest.fixture(scope="session")
def torch_processes(sealed):
    processes = [Process() for _ in range(4)]
    yield processes
    for process in processes:
        process.close()


@pytest.fixture
def make_world(torch_processes, tmp_path):
    """Makes a `World` of `size` shared processes and any `others`."""
    stores = (tmp_path / f"store{number}" for number in itertools.count())

    def make_world(size, backend="tensorway", timeout=60, others=()):
        leave()
        return World([*torch_processes[:size], *others], backend, next(stores), timeout)

    def leave():
        for process in torch_processes:
            process.start(_leave)
        for process in torch_processes:
            process.result()

    yield make_world
    leave()
