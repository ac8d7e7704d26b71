"""Runs seeded random Ray programs, and prints what each step gave. It does not name Tensorway.

random_program.py ADDRESS FIRST_SEED COUNT
"""

import asyncio
import gc
import json
import os
import random
import sys
import tempfile
import zlib

import numpy as np
import ray

STEPS = 60


def make(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 100, 20_000, 140_000, 600_000], rng.integers(1, 4))
    arrays = [rng.integers(0, 1 << 40, size) for size in sizes]
    return [arrays[0], arrays, {"x": tuple(arrays), "seed": seed}][seed % 3]


def digest(value):
    if isinstance(value, ray.ObjectRef):
        return digest(ray.get(value, timeout=120))
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, zlib.crc32(value)]
    if isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return [type(value).__name__, [[key, digest(part)] for key, part in parts]]
    return value


def combine(seed, *values, other=None):
    return [make(seed), zlib.crc32(json.dumps(digest([values, other])).encode())]


def fail_once(how, marker, seed, value):
    if not os.path.exists(marker):
        open(marker, "w").close()
        if how == "exit":
            os._exit(1)
        raise KeyError(seed)
    return combine(seed, value)


def items(seed, value):
    yield value
    for each in range(seed, seed + 3):
        yield make(each)


class Actor:
    def __init__(self, first=None):
        self.kept = [first]

    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def swap(self, value):
        self.kept.append(value)
        return self.kept.pop(0)

    def items(self, seed, value):
        yield from items(seed, value)


class AsyncActor(Actor):
    async def call(self, function, *args, **kwargs):
        await asyncio.sleep(0)
        return function(*args, **kwargs)


def outcome(call):
    try:
        return digest(call())
    except ray.exceptions.RayError as error:
        return [type(error).__name__, type(getattr(error, "cause", None)).__name__]


def run(seed, folder):
    rng, refs, trace = random.Random(seed), [ray.put(make(seed))], []
    task = ray.remote(num_cpus=0)

    def start():
        options = rng.choice([{}, {}, {"max_concurrency": 2}])
        kind = rng.choice([Actor, AsyncActor])
        first = rng.choice([None, make(rng.randrange(99))])
        return ray.remote(num_cpus=0, **options)(kind).remote(first)

    def settle():
        ray.wait(list(set(refs)), num_returns=len(set(refs)), timeout=120)

    def step(number):
        n, ref, at = rng.randrange(1 << 20), rng.choice(refs), rng.randrange(len(actors))
        argument = rng.choice([ref, ref, [ref], {"ref": ref, "own": make(n)}, make(n)])
        actor, marker = actors[at], os.path.join(folder, f"{seed}-{number}")
        match rng.choice("pttaaakmgGsrewddxf"):
            case "p":
                refs.append(ray.put([make(n), ref] if n % 2 else make(n)))
            case "t":
                refs.append(task(combine).remote(n, argument, other=ref))
            case "a":
                refs.append(actor.call.remote(combine, n, argument))
            case "k":
                refs.append(actor.call.remote(combine, n, other=argument))
            case "m":
                pair = actor.call.options(num_returns=2)
                refs.extend(pair.remote(lambda value: (make(n), value), argument))
            case "g":
                refs.extend(task(items).remote(n, argument))
            case "G":
                refs.extend(actor.items.remote(n, argument))
            case "s":
                ray.wait([swapped := actor.swap.remote(argument)], timeout=120)
                refs.append(swapped)
            case "r":
                retried = task(fail_once).options(max_retries=n % 2, retry_exceptions=True)
                refs.append(retried.remote("raise", marker, n, argument))
            case "e" if n % 4 == 0:
                # A worker that exits takes the tasks with it that Ray has lined up for it.
                settle()
                refs.append(
                    task(fail_once).options(max_retries=n % 8).remote("exit", marker, n, ref)
                )
                settle()
            case "w":
                trace.append(outcome(lambda: ref.future().result(120)))
            case "d" if len(refs) > 2:
                trace.append(outcome(lambda: ray.get(refs.pop(n % len(refs)), timeout=120)))
            case "f":
                settle()  # Otherwise it is chance which of several errors is raised.
                trace.append(outcome(lambda: ray.get(refs[-4:], timeout=120)))
            case "x" if n % 2:
                settle()
                ray.kill(actor)
                while outcome(lambda: actor.call.remote(int)) == 0:
                    pass
                refs.append(actor.call.remote(combine, n, argument))
                actors[at] = start()

    actors = [start(), start()]
    for number in range(STEPS):
        step(number)
    return trace + [outcome(lambda ref=ref: ref) for ref in refs]


if __name__ == "__main__":
    ray.init(address=sys.argv[1], log_to_driver=False, logging_level="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
            print(json.dumps(run(seed, folder)), flush=True)
    gc.collect()
    print("done", flush=True)
    sys.stdin.read()  # The job lives on while its caller looks at what it still holds.
