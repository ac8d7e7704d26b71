"""A short run of the seeded fault test. `make soak` is the long one."""

import subprocess

import pytest

from support import ROOT

SOAK = ROOT / "tools" / "soak"


@pytest.mark.slow
def test_faults_of_every_kind_cause_no_wrong_byte_hang_stray_error_or_leak(hosts):
    subprocess.run([SOAK, "--seed=1", "--faults=80", "--seconds=0"], check=True)


@pytest.mark.slow
def test_a_stores_calls_stay_linearizable_and_nothing_is_lost(hosts):
    subprocess.run([SOAK, "store", "--seed=1", "--faults=80"], check=True)
