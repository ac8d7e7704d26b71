"""The pool gives back the memory that it does not need, and harms no value or result."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from support.observe import memory
from support.processes import eventually, kept
from support.samples import MIB, is_noise, noise
from tensorway._transfer import hold


def threads(pid):
    return [path.read_text().strip() for path in Path(f"/proc/{pid}/task").glob("*/comm")]


@pytest.mark.slow
def test_idle_processes_give_a_burst_back_and_then_lie_still(spawn):
    def put(seeds):
        """The result that is kept is mapped. The others are copied, and so need the pool."""
        return [hold(noise(seed, 4 * MIB), seed > 0, always_copy=seed != 20) for seed in seeds]

    def get_and_keep_one(refs):
        kept["result"] = tw.get(refs)[20]

    source, reader = spawn(), spawn()
    reader(tw.get, source(tw.put, 0))
    before = [memory(process.pid, "VmRSS") for process in (source, reader)]

    def grown():
        return [memory(p.pid, "VmRSS") - at for p, at in zip((source, reader), before, strict=True)]

    refs = source(put, range(48))
    reader(get_and_keep_one, refs)
    for ref in refs[:30] + refs[31:]:
        ref.release()
    assert min(grown()) > 150 * MIB
    eventually(lambda: max(grown()) < 40 * MIB)
    eventually(lambda: "tensorway-trim" not in threads(source.pid) + threads(reader.pid))
    assert max(process(tw.stats).pool.reserved for process in (source, reader)) < 8 * MIB

    assert reader(lambda: is_noise(kept["result"], 20, 4 * MIB))
    seeds = [30, 0, *range(100, 120)]
    again = [refs[30], *source(put, seeds[1:])]
    assert reader(lambda: all(map(is_noise, tw.get(again), seeds, [4 * MIB] * len(seeds))))


def test_small_results_that_are_kept_do_not_pin_the_memory_around_them(spawn):
    def run():
        data, rng, small = np.ones(4 * MIB, np.uint8), random.Random(1), []
        before, window = memory(os.getpid(), "VmRSS"), []
        for seed in range(200):
            value = data[: rng.randrange(MIB, 4 * MIB)], noise(seed, 8 if seed % 2 else 20_000)
            with tw.put(value) as ref:
                window = [*window[-60:], tw.get(ref)]
            small.append(window[-1][1])
        window.clear()
        tw.trim()
        assert all(is_noise(array, seed, len(array)) for seed, array in enumerate(small))
        return memory(os.getpid(), "VmRSS") - before, tw.stats().pool.reserved

    assert max(spawn()(run)) < 24 * MIB


def test_a_forked_child_keeps_a_result_whose_pages_its_parent_gives_back(spawn):
    def run():
        with hold([noise(seed, 4 * MIB) for seed in range(3)], True, always_copy=True) as ref:
            results = tw.get(ref)
        trimmed, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.read(trimmed, 1)
            right = is_noise(results.pop(), 2, 4 * MIB)
            tw.trim()
            os._exit(not (right and is_noise(results[1], 1, 4 * MIB)))
        del results[1:]
        freed = tw.trim()
        os.write(tell, b"!")
        return freed >= 20 * MIB, os.waitpid(child, 0)[1]

    assert spawn()(run) == (True, 0)


def test_the_pool_grows_ahead_of_values_that_pile_up_but_not_of_a_loop(spawn):
    def put(count, window):
        kept["refs"] = []
        for seed in range(count):
            kept["refs"] = [*kept["refs"][-window:], tw.put(noise(seed, 20 * MIB))][-window:]

    def spare():
        pool = tw.stats().pool
        return pool.reserved - pool.used

    source = spawn()
    source(put, 6, 1)
    assert "tensorway-grow" not in threads(source.pid)
    assert source(tw.stats).pool.reserved == 40 * MIB
    source(put, 6, 6)
    eventually(lambda: source(spare) >= 20 * MIB)
    assert source(lambda: all(map(is_noise, tw.get(kept["refs"]), range(6), [20 * MIB] * 6)))
