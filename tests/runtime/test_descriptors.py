"""Under a low `ulimit -n`, whatever is idle makes way for transfers and for the program."""

import asyncio
import contextlib
import os
import resource

import numpy as np
import pytest

import tensorway as tw
from support.forked import NBYTES, forked, forked_sources
from support.processes import kept
from support.samples import MIB, is_noise, noise

LIMIT = 64


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))


def open_all():
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.dup(0))
    return files


def free_descriptors():
    return len([os.close(file) for file in open_all()])


def test_a_reader_gets_from_more_sources_than_it_has_descriptors(spawn):
    def read(refs):
        async def at_once():
            return await asyncio.gather(*map(tw.get_async, refs))

        limit_descriptors()
        rounds = [list(map(tw.get, refs)), tw.get(refs), asyncio.run(at_once())]
        assert free_descriptors() >= 8
        # The program takes every descriptor that is left, so idle connections have to go.
        tw.get(refs[0])
        open_all()
        rounds.append(list(map(tw.get, refs)))
        return [all(is_noise(got, n, NBYTES) for n, got in enumerate(each)) for each in rounds]

    with forked_sources(spawn(), LIMIT + 6) as sources:
        assert spawn()(read, [ref for _, ref in sources]) == [True] * 4


@pytest.mark.parametrize("kind", ["copied", "lent", "store"])
def test_a_source_serves_more_readers_than_it_has_descriptors(spawn, kind):
    def serve():
        limit_descriptors()
        if kind != "store":
            return tw.put(noise(1, NBYTES), copy=kind == "copied")
        store = tw.Store("1MiB")
        store.put({"key": noise(1, NBYTES)})
        return store

    def read(_=None):
        return is_noise(handle.get("key") if kind == "store" else tw.get(handle), 1, NBYTES)

    source, first = spawn(), spawn()
    handle = source(serve)
    assert first(read)
    with forked(spawn(), LIMIT + 6, read) as readers:
        assert all(right for _, right in readers)
        assert source(free_descriptors) >= 8
        assert first(read)


def test_copied_values_take_few_descriptors_and_unused_ones_make_way(spawn):
    def put():
        limit_descriptors()
        before, value = free_descriptors(), np.ones(6 * MIB, np.uint8)
        kept["refs"] = [tw.put(value) for _ in range(64)]
        assert before - free_descriptors() <= 20
        assert tw.stats().pool.reserved <= 64 * value.nbytes + 64 * MIB
        for ref in kept.pop("refs"):
            ref.release()
        open_all()
        return is_noise(tw.get(tw.put(noise(2, 100))), 2, 100)

    assert spawn()(put)
