"""Processes for the tests of groups to use as ranks, kept from one test to the next."""

import contextlib

import pytest

from support.processes import Process, kept


@pytest.fixture(scope="module")
def pools():
    """By transport, the processes that earlier tests have left alive."""
    alive = {"shm": [], "tcp": []}
    yield alive
    for process in alive["shm"] + alive["tcp"]:
        process.close()


def borrow(request, pools, transports):
    pool, failures = pools[transports], request.session.testsfailed
    pool += [Process(transports=transports) for _ in range(4 - len(pool))]
    yield list(pool)
    for process in list(pool):
        if process.popen.poll() is None and request.session.testsfailed == failures:
            process.thaw()
            with contextlib.suppress(EOFError, BrokenPipeError):
                process(lambda: kept.clear())
                continue
        pool.remove(process)
        with contextlib.suppress(BrokenPipeError):
            process.close()


@pytest.fixture(params=["shm", "tcp"])
def processes(request, pools):
    yield from borrow(request, pools, request.param)


@pytest.fixture
def nearby(request, pools):
    """For what does not depend on the path."""
    yield from borrow(request, pools, "shm")
