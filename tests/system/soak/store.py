"""Kills, freezes and cuts off the units of a store under its clients, and checks what those saw.

The calls on each key must be linearizable, a put must never show in part, and no value may be lost.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter

import numpy as np

import tensorway as tw
from support import ROOT
from support.processes import Process, eventually, kept
from support.stores import Authority, used
from system.soak import faults

UNIT_HOSTS = [1, 2, 2, 3]
CLIENT_HOSTS = [1, 2, 3]
TICK = 0.025
"""A unit is expelled after 12 of these, so that the faults can be short."""
HOT = [["a"], ["b"], ["c", "d"], ["e", "f", "g"]]
"""The keys of a group are always written together."""
COLD = [[f"cold{n}"] for n in range(40)]
"""These are seldom written, and so are spilled, and copied again after each death."""


def value(number):
    return np.full(10 if number % 3 else 12_000, number)


def number_of(array):
    assert np.array_equal(array, value(int(array[0]))), "a value is not whole"
    return int(array[0])


def call(store, groups, kind, number, timeout):
    """What one call has done to each key."""
    keys = [key for group in groups for key in group]
    if kind == "put":
        store.put(dict.fromkeys(keys, value(number)), timeout=timeout)
        return [(key, "wrote", number) for key in keys]
    if kind == "delete":
        store.delete(keys, timeout=timeout)
        return [(key, "wrote", 0) for key in keys]
    if kind == "keys":
        listed = store.keys(timeout=timeout)
        return [(key, "saw", int(key in listed)) for key in keys]
    try:
        found = dict(zip(keys, map(number_of, store.get(keys, timeout=timeout)), strict=True))
    except KeyError as error:
        return [(key, "read", 0) for key in error.keys]
    assert all(len({found[key] for key in group}) == 1 for group in groups), "a put shows in part"
    return [(key, "read", number) for key, number in found.items()]


def make_calls(store, seed, me, stop):
    """The last call reads every key, and must succeed."""
    draw, history, unsettled, errors = random.Random(f"{seed} {me}"), [], [], Counter()
    for step in range(1, 1 << 40):
        is_last = stop.wait(draw.uniform(0, 0.03))
        kind = "keys" if is_last else draw.choice(["put"] * 4 + ["get"] * 5 + ["delete", "keys"])
        groups = HOT + COLD if is_last else draw.sample(HOT, draw.randint(1, 2))
        if not is_last and draw.random() < (0.5 if kind == "get" else 0.05):
            groups.append(draw.choice(COLD))
        number, began = step * 10 + me, time.monotonic_ns()
        timeout = 120 if is_last else draw.choice([0.0005, 0.05, 1, 1])
        try:
            accesses = call(store, groups, kind, number, timeout)
        except (tw.DeadlineError, tw.UnreachableError) as error:
            assert not is_last, error
            errors[type(error).__name__] += 1
            if kind in ("put", "delete"):
                written = number if kind == "put" else 0
                unsettled += [(began, key, "may-have-written", written) for key in sum(groups, [])]  # noqa: RUF017
            continue
        ended = time.monotonic_ns()
        unsettled += [(began, *access) for access in accesses]
        history += [f"{key} {at} {ended} {verb} {n}\n" for at, key, verb, n in unsettled]
        unsettled.clear()
        if is_last:
            break
    for group in HOT + COLD:
        began, accesses = time.monotonic_ns(), call(store, [group], "get", 0, 120)
        history += [
            f"{key} {began} {time.monotonic_ns()} {verb} {n}\n" for key, verb, n in accesses
        ]
    return history, errors


def start_calls(store, seed, me):
    def run():
        try:
            kept["outcome"] = make_calls(store, seed, me, kept["stop"])
        except BaseException as error:
            kept["outcome"] = error

    kept["stop"], kept["thread"] = threading.Event(), threading.Thread(target=run)
    kept["thread"].start()


def check_calls():
    if isinstance(outcome := kept.get("outcome"), BaseException):
        raise outcome
    return outcome


def end_calls():
    kept["stop"].set()
    kept["thread"].join()
    return check_calls()


class Soak:
    def __init__(self, seed, folder):
        self.draw, self.folder = random.Random(seed), folder
        self.units = [Process(host, log="off") for host in UNIT_HOSTS]
        self.clients = [Process(host, log="off") for host in CLIENT_HOSTS]
        self.authority = Authority(*map(self._start_unit, self.units), tick=TICK)
        self.store = self.authority.store
        for me, client in enumerate(self.clients):
            client(start_calls, self.store, seed, me)

    def _start_unit(self, process):
        return process(tw.Store, "2MiB", spill=self.folder)

    def has_recovered(self):
        stats = self.store.stats()
        return len(stats) == len(self.units) and not any(unit.missing for unit in stats)

    def inject(self):
        """Gives the kinds of fault that it has injected. Only deaths come one at a time."""
        kinds, heals = (
            self.draw.choices(["kill", "freeze", "cut"], [1, 6, 1], k=self.draw.randint(1, 3)),
            [],
        )
        victims = self.draw.sample(self.units + self.clients, len(kinds))
        if "kill" in kinds:
            eventually(self.has_recovered, 120)
            at = self.draw.randrange(len(self.units))
            kinds = ["kill"] + [kind for kind in kinds if kind != "kill"]
            victims = [dead := self.units[at], *(it for it in victims if it is not dead)]
        for kind, victim in zip(kinds, victims, strict=False):
            time.sleep(self.draw.uniform(0, 0.05))
            if kind == "cut":
                # The worker of that number is on host 2 or 3, and the authority on host 1.
                cut = self.draw.choice([faults.link_down, faults.black_hole])
                heals.append(cut(None, self.draw.choice([2, 4]), self.draw))
            else:
                heals.append(
                    faults.freeze(victim, None, None) if kind == "freeze" else victim.close()
                )
        time.sleep(self.draw.choice([0.02, 0.1, 0.45]))
        for heal in filter(None, heals):
            heal()
        if "kill" in kinds:
            self.units[at] = Process(UNIT_HOSTS[at], log="off")
            self.authority.add(self._start_unit(self.units[at]))
        for client in self.clients:
            client(check_calls)
        return kinds

    def finish(self):
        eventually(self.has_recovered, 120)
        outcomes = [client(end_calls) for client in self.clients]
        keys = self.store.keys()
        eventually(lambda: sum(unit.values for unit in self.store.stats()) >= 2 * len(keys), 120)
        self.store.delete(keys)
        eventually(lambda: self.has_recovered() and not any(used(self.store)), 120)
        assert not any(unit.values or unit.spilled for unit in self.store.stats())
        history = [line for lines, _ in outcomes for line in lines]
        return history, sum((errors for _, errors in outcomes), Counter())


def main():
    parser = argparse.ArgumentParser(prog="tools/soak store", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument("--faults", type=int, default=2000, help="how many to inject (2000)")
    options = parser.parse_args()
    print(f"seed {options.seed}")
    tw.configure(log="off")
    with tempfile.TemporaryDirectory() as folder:
        soak, injected = Soak(options.seed, folder), Counter()
        while injected.total() < options.faults:
            injected.update(soak.inject())
        history, errors = soak.finish()
    print(f"{injected.total()} faults: {dict(injected)}")
    print(f"{len(history)} accesses to keys; calls that failed: {dict(errors)}")
    check = ROOT / "target" / "debug" / "examples" / "check_history"
    sys.exit(subprocess.run(check, input="".join(history), text=True).returncode)


if __name__ == "__main__":
    from system.soak import store  # By this name, the processes find its functions.

    store.main()
