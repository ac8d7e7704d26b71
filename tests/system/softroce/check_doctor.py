"""What the doctor says of RDMA devices."""

import contextlib
import io
import json
import os
import resource

from system.softroce.vm import run
from tensorway.cli import main


def doctor(locked_memory=None):
    output = io.StringIO()
    if locked_memory is not None:
        doctor()  # Loads the modules, which another user may not be able to read.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (locked_memory, locked_memory))
        os.setuid(65534)
    with contextlib.redirect_stdout(output):
        status = main(["doctor", "--json"])
    found = json.loads(output.getvalue())
    about_rdma = (one for one in found["problems"] if "huge pages" not in one["what"])
    return status, found["rdma"], [" => ".join(list(one.values())[:3]) for one in about_rdma]


def test_sound_devices_are_listed_with_no_problem(fork):
    status, ports, problems = fork(["rxe1"])(doctor)
    assert (status, problems) == (0, [])
    assert [(port["name"], port["rank"]) for port in ports if port["rank"]] == [("rxe1:1", 1)]
    [port] = [port for port in ports if port["name"] == "rxe0:1"]
    assert (port["kind"], port["mtu"], port["addresses"]) == ("roce", 4096, ["192.0.2.1"])


def test_a_port_that_is_down_comes_with_the_command_that_mends_it(fork, links):
    links.cut(0)
    status, _, [problem] = fork(["rxe1"])(doctor)
    assert status == 1 and problem.startswith("error => rxe1:1 is down => ")
    run(problem.split("`")[1])
    assert fork(["rxe1"])(doctor)[0] == 0


def test_a_limit_on_locked_memory_is_a_warning_until_nothing_fits(fork):
    status, _, [problem] = fork(["rxe1"])(doctor, 8 << 20)
    assert status == 0 and "is 8 MiB" in problem and "ulimit -l unlimited" in problem
    status, _, [problem] = fork(["rxe1"])(doctor, 64 << 10)
    assert status == 1 and "2 MiB wanted" in problem and "ulimit -l unlimited" in problem
