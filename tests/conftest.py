import os
import socket

import pytest
from processes import Process

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@pytest.fixture
def spawn():
    """Starts `Process`es, and ends them after the test."""
    started = []

    def spawn(*args, **kwargs):
        started.append(Process(*args, **kwargs))
        return started[-1]

    yield spawn
    for process in started:
        process.close()


@pytest.fixture(scope="session")
def hosts():
    """The number of test hosts. Tests run on the first."""
    if "TENSORWAY_TEST_HOSTS" not in os.environ:
        pytest.skip("needs the test hosts of tools/hosts, and so root")
    return int(os.environ["TENSORWAY_TEST_HOSTS"])


@pytest.fixture(scope="session")
def sealed():
    """For tests that start Ray, whose defaults probe outside addresses."""
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not alone and "TENSORWAY_TEST_HOSTS" not in os.environ:
        pytest.skip("starts Ray, so it runs only inside tools/sealed or tools/hosts")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report
