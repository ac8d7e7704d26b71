"""The faults, and the errors that each can explain."""

import os
import re
import resource
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tensorway as tw
from support.samples import MIB
from system.soak import work

HOSTS = [1, 1, 2, 2, 3]
"""Where each worker runs."""
SURVIVORS = {0, 2}
"""The workers that are never killed, so that a leak has time to show."""
POOL_LIMIT = 1024 * MIB


@dataclass
class Fault:
    kind: str
    victim: int
    heal: Callable[[], object] = lambda: None

    @property
    def silences(self):
        """Whether the victim may be unable to report until this has healed."""
        return self.kind in ("freeze", "no memory")

    def __str__(self):
        return f"{self.kind} of worker {self.victim}"


def _run(command):
    subprocess.run(command.split(), check=True)


def _switch(command):
    _run(f"nsenter --target 1 --net ip link set {command}")


def _mend_links(commands, run):
    for command in commands:
        run(command)
    # Or a neighbour that did not answer would count as unreachable for a while yet.
    for host in set(HOSTS):
        _run(f"ip -n h{host} neighbour flush all")


def _networks(random):
    return random.choice([[0], [1], [1], [0, 1]])


def link_down(process, victim, random):
    """The host knows that its interfaces are down."""
    names = [("eth0", "ib0")[net] for net in _networks(random)]
    commands = [f"ip -n h{HOSTS[victim]} link set {name}" for name in names]
    for command in commands:
        _run(f"{command} down")
    return lambda: _mend_links([f"{command} up" for command in commands], _run)


def black_hole(process, victim, random):
    """Packets vanish, and nobody is told."""
    ports = {f"port{net}-{HOSTS[victim]}": f"switch{net}" for net in _networks(random)}
    for port in ports:
        _switch(f"{port} nomaster")
    return lambda: _mend_links([f"{port} master {to}" for port, to in ports.items()], _switch)


def _limit(process, kind, soft):
    before = resource.prlimit(process.pid, kind)
    resource.prlimit(process.pid, kind, (soft, before[1]))
    return lambda: process.popen.poll() is None and resource.prlimit(process.pid, kind, before)


def no_descriptors(process, victim, random):
    held = len(os.listdir(f"/proc/{process.pid}/fd"))
    return _limit(process, resource.RLIMIT_NOFILE, max(16, held - random.randrange(20)))


def no_memory(process, victim, random):
    process.ask(tw.trim)
    status = Path(f"/proc/{process.pid}/status").read_text()
    mapped = int(re.search(r"VmSize:\s*(\d+)", status)[1]) << 10
    return _limit(process, resource.RLIMIT_AS, mapped + random.randrange(MIB))


def full_pool(process, victim, random):
    process.ask(work.limit_pool, random.randrange(1, 8 * MIB))
    return lambda: process.ask(work.limit_pool, POOL_LIMIT)


def freeze(process, victim, random):
    process.freeze()
    return process.thaw


KINDS = {
    "kill": lambda process, *_: process.kill(),
    "freeze": freeze,
    "link down": link_down,
    "black hole": black_hole,
    "no descriptors": no_descriptors,
    "no memory": no_memory,
    "full pool": full_pool,
    "fork": lambda process, *_: process.ask(work.fork),
    "cancel": lambda process, *_: process.ask(work.cancel),
    "Ctrl-C": lambda process, *_: process.ask(work.interrupt),
    "abort": lambda process, *_: process.ask(work.abort),
}
MAY_KILL = {"kill", "no memory"}
CUTS = {"link down", "black hole"}
SHORTAGES = {"no descriptors", "no memory", "full pool"}


def choose(random):
    """One to four kinds of fault, each with a victim of its own."""
    chosen = []
    for victim in random.sample(range(len(HOSTS)), random.randint(1, 4)):
        kinds = [kind for kind in KINDS if kind not in MAY_KILL or victim not in SURVIVORS]
        chosen.append((random.choice(kinds), victim))
    # These wait for a get of their own, which would outlast its patience if a peer were frozen.
    return sorted(chosen, key=lambda fault: fault[0] not in ("cancel", "Ctrl-C"))


def inject(kind, process, victim, random):
    heal = KINDS[kind](process, victim, random)
    return Fault(kind, victim, heal) if heal else Fault(kind, victim)


def explains(faults, dead, failure, group_was_hurried):
    """Whether the faults of a round are cause enough for a call to fail as it did."""
    error, hosts = failure.error, {HOSTS[party] for party in failure.parties}
    struck = {fault.kind for fault in faults if fault.victim in failure.parties}
    cut = len(hosts) > 1 and any(f.kind in CUTS and HOSTS[f.victim] in hosts for f in faults)
    lost, short = bool(dead & failure.parties), bool(struck & SHORTAGES)
    hurried = failure.timeout < work.LONG_TIMEOUT
    if failure.kind in ("form", "collective"):
        # One rank's failure reaches the others as it is, or as that rank's leaving.
        hurried |= group_was_hurried
        lost |= hurried or cut or short or "abort" in struck
    causes = {
        tw.DeadlineError: hurried,
        tw.PeerLostError: lost,
        tw.UnreachableError: cut,
        tw.ReleasedError: failure.fleeting,
        MemoryError: short,
    }
    return any(caused and isinstance(error, kind) for kind, caused in causes.items())
