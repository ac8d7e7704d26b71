import contextlib

import pytest
import ray

from support import jobs
from support.processes import Process


@pytest.fixture(scope="package")
def job(cluster):
    """The driver of a second job on the shared cluster."""
    with contextlib.closing(Process()) as driver:
        driver(jobs.start, address=cluster)
        yield driver
        driver(ray.shutdown)
