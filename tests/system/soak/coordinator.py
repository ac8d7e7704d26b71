"""Runs the rounds, and judges them."""

import contextlib
import os
import random
import select
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from support.processes import Process, eventually, on_host
from support.stores import joined, used
from system.soak import faults, work
from system.soak.faults import HOSTS, SURVIVORS

UNITS = [0, 2, 3]
"""The workers that hold the store."""
GRACE = 5
"""How late a call may return on a crowded machine. It is less than any timer of the network's."""
HANG = work.LONG_TIMEOUT + 30


class Worker(Process):
    def __init__(self, number):
        super().__init__(HOSTS[number], pool_limit=faults.POOL_LIMIT, log="off")
        self.number = number

    def answer(self):
        answered, _, _ = select.select([self.popen.stdout], [], [], HANG)
        assert answered, f"worker {self.number} hangs"
        try:
            return self.result()
        except EOFError:
            raise Died(f"worker {self.number} has died: {self.popen.wait()}") from None

    def ask(self, function, *args):
        self.start(function, *args)
        return self.answer()


class Died(AssertionError):
    pass


class Coordinator:
    def __init__(self, seed):
        self.seed, self.rounds = seed, 0
        self.workers = [Worker(number) for number in range(len(HOSTS))]
        self.store = self.members = None
        self.faults, self.errors, self.total = Counter(), Counter(), work.Report()
        self.latest = []
        """The faults of the latest round."""
        self.each(work.start_up)

    def each(self, function, arguments=lambda number: ()):
        for worker in self.workers:
            worker.start(function, *arguments(worker.number))
        return [worker.answer() for worker in self.workers]

    def round(self, calm=False):
        self.rounds += 1
        draw = random.Random(f"{self.seed} {self.rounds}")
        hurried, chosen = (False, []) if calm else (draw.random() < 0.5, faults.choose(draw))
        self.latest = []
        self._begin(draw, hurried, calm)
        for kind, victim in chosen:
            time.sleep(draw.uniform(0, 0.04))
            self.latest.append(faults.inject(kind, self.workers[victim], victim, draw))
            self.faults[kind] += 1
        time.sleep(draw.uniform(0.01, 0.08))
        reports = self._finish(hurried)
        dead = set(range(len(HOSTS))) - reports.keys()
        self._judge(reports, dead)
        self._replace(dead)

    def _begin(self, draw, hurried, calm):
        seed, members = draw.getrandbits(64), draw.sample(range(len(HOSTS)), len(HOSTS))
        rendezvous = None
        if self.store is None:
            self.store = joined(*(self.workers[unit].ask(work.start_unit) for unit in UNITS))
        if self.members is None:
            self.each(work.leave_group)
            self.members, rendezvous = members, f"198.18.0.{HOSTS[members[0]]}:29500"
        offers = [each for some in self.each(work.offer, lambda me: (seed, me)) for each in some]
        # Nobody would tell the others of a rank that is killed before it has joined.
        forming = work.LONG_TIMEOUT if calm else 0.7
        common = hurried, offers, self.store, UNITS, self.members, rendezvous, forming
        self.each(work.begin, lambda me: (work.Plan(seed, me, *common),))

    def _finish(self, hurried):
        """Heals the faults, and gives the report of each worker that lives."""
        reports = {}
        if not hurried:
            self._heal()
        killed = {fault.victim for fault in self.latest if fault.kind == "kill"}
        starved = {fault.victim for fault in self.latest if fault.kind == "no memory"}
        silent = {fault.victim for fault in self.latest if fault.silences}
        living = [worker for worker in self.workers if worker.number not in killed]
        for worker in living:
            if worker.number not in silent:
                worker.start(work.finish)
        if hurried:
            reports = {w.number: w.answer() for w in living if w.number not in silent}
            self._heal()
        for worker in living:
            if worker.number in silent:
                with contextlib.suppress(BrokenPipeError):
                    worker.start(work.finish)
        for worker in living:
            try:
                if worker.number not in reports:
                    reports[worker.number] = worker.answer()
            except Died:
                # A process that cannot have a few bytes more is ended by Rust, or by Python.
                if worker.number not in starved:
                    raise
                self.errors["death for want of memory"] += 1
        return reports

    def _heal(self):
        for fault in self.latest:
            fault.heal()

    def _judge(self, reports, dead):
        failures = [failure for report in reports.values() for failure in report.failures]
        in_group = [failure for failure in failures if failure.kind in ("form", "collective")]
        hurried = any(failure.timeout < work.LONG_TIMEOUT for failure in in_group)
        frozen = {fault.victim for fault in self.latest if fault.kind == "freeze"}
        wrongs = []
        for number, report in reports.items():
            if number in frozen:
                report.overrun.clear()
            if max(report.overrun.values(), default=0) > GRACE:
                report.wrongs.append(f"calls outlasted their deadlines by {report.overrun} s")
            for failure in report.failures:
                self.errors[type(failure.error).__name__] += 1
                if not faults.explains(self.latest, dead, failure, hurried):
                    report.wrongs.append(f"no fault explains {failure}")
            wrongs += [f"worker {number}: {wrong}" for wrong in report.wrongs]
            report.failures = []
            self.total.add(report)
        assert not wrongs, "\n".join(wrongs)
        if in_group or dead or any(fault.kind == "abort" for fault in self.latest):
            self.members = None

    def _replace(self, dead):
        for number in dead:
            with contextlib.suppress(BrokenPipeError):
                self.workers[number].close()
            self.workers[number] = Worker(number)
        for number in dead:
            self.workers[number].ask(work.start_up)
        if dead.intersection(UNITS):
            self.store.close()
            self.store = None

    def rest(self):
        """Checks that all works again and that nothing is held. Gives each survivor's usage."""
        self.round(calm=True)
        self.members = None

        def emptied():
            # Another process's put that has timed out may land yet.
            self.store.delete(self.store.keys())
            return not any(used(self.store))

        eventually(emptied, HANG)
        held = []

        def nothing_is_held():
            held[:] = self.each(work.leftovers)
            return held == [([], 0)] * len(HOSTS)

        try:
            eventually(nothing_is_held, HANG)
        except AssertionError:
            raise AssertionError(f"values and pool bytes are still held: {held}") from None
        return {number: self.workers[number].ask(work.usage) for number in sorted(SURVIVORS)}

    def show_stacks(self):
        for worker in self.workers:
            print(f"worker {worker.number} is pid {worker.pid}, on host {HOSTS[worker.number]}")
            if worker.popen.poll() is None:
                worker.thaw()
                os.kill(worker.pid, signal.SIGUSR1)
                time.sleep(0.2)

    def end(self):
        """Kills every worker, and checks that they leave nothing."""
        for worker in self.workers:
            worker.close()
        others = {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {1, os.getpid()}
        assert not others, f"processes are left: {others}"
        for host in set(HOSTS):
            listed = subprocess.check_output([*on_host(host), "ss", "-Hlxtp"], text=True)
            # This process listens as the store's authority.
            sockets = [line for line in listed.splitlines() if f"pid={os.getpid()}," not in line]
            assert not sockets, f"sockets are left: {sockets}"
        assert not os.listdir("/dev/shm"), "files are left in /dev/shm"
