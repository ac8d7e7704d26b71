"""Processes, links and counters inside tools/softroce-vm.

Two links join the readers' devices to the sources': rxe0 to rxe1, and rxe2 to rxe3. Sockets stay
on loopback, so a fault on a link touches RDMA alone.
"""

import json
import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

import cloudpickle

from support.processes import eventually

READER = ("rxe0", "rxe2")
SOURCE = ("rxe1", "rxe3")
PACKET = 4096


def run(command):
    return subprocess.check_output(command, shell=True, text=True)


def add_second_link():
    run("ip link add veth2 type veth peer name veth3")
    for number in (2, 3):
        name = f"veth{number}"
        Path(f"/proc/sys/net/ipv4/conf/{name}/accept_local").write_text("1")
        run(f"ip address add 198.51.100.{number}/24 dev {name}; ip link set {name} mtu 4200 up")
    for number in (2, 3):
        run(f"rdma link add rxe{number} type rxe netdev veth{number}")


def is_up(device):
    return "ACTIVE" in Path(f"/sys/class/infiniband/{device}/ports/1/state").read_text()


def packets(device):
    """How many the device has received."""
    counter = Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters")
    (counter / "lifespan").write_text("0")  # Or the kernel answers from a cache.
    return int((counter / "rcvd_pkts").read_text())


def held_by(process, kind):
    """The kernel's description of each `mr` or `qp` that a process's threads have made."""
    threads = set(map(int, os.listdir(f"/proc/{process.pid}/task")))
    found = json.loads(run(f"rdma -j resource show {kind}"))
    return {json.dumps(one) for one in found if one.get("pid") in threads}


def registrations(process):
    return held_by(process, "mr")


class Links:
    """Faults on the sources' ends of the links, all mended by `mend`."""

    def __init__(self):
        self.down, self.shaped = set(), set()

    def shape(self, rule, links=(0, 1)):
        for link in links:
            run(f"tc qdisc replace dev veth{2 * link + 1} root netem limit 100000 {rule}")
            self.shaped.add(link)

    def cut(self, *links):
        for link in links:
            run(f"ip link set veth{2 * link + 1} down")
            self.down.add(link)

    def mend(self):
        while self.shaped:
            run(f"tc qdisc del dev veth{2 * self.shaped.pop() + 1} root")
        while self.down:
            run(f"ip link set veth{2 * self.down.pop() + 1} up")
        eventually(lambda: all(map(is_up, READER + SOURCE)))


class Forked:
    """Like `processes.Process`, but forked: the VM takes many seconds to start Python."""

    def __init__(self, **settings):
        self._pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.environ.update({f"TENSORWAY_{k.upper()}": str(v) for k, v in settings.items()})
                while True:
                    theirs.send_bytes(cloudpickle.dumps(_call(*theirs.recv())))
            finally:
                os._exit(1)
        theirs.close()

    def start(self, function, *args, **kwargs):
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))

    def is_busy(self):
        return not self._pipe.poll()

    def result(self):
        raised, result = self._pipe.recv()
        if raised:
            raise result
        return result

    def __call__(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def kill(self):
        if not self._pipe.closed:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._pipe.close()


def _call(function, args, kwargs):
    try:
        return False, function(*args, **kwargs)
    except BaseException as error:
        return True, error
