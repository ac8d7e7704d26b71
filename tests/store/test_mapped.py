"""Results that are private mappings of a unit's memory."""

import os

import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import kept
from support.samples import MIB
from support.stores import filled, used

KEYS = list("abcd")


def rows(mark):
    return torch.arange(4 * MIB, dtype=torch.int32).reshape(4, -1) + mark


def mapped():
    return tw.stats().transfers[-1].mapped


@pytest.fixture
def store(spawn):
    unit = spawn()
    with unit(tw.Store, "20MiB") as store:
        store.put({"odd": filled(1, 7)})
        store.put(rows(0), keys=KEYS)
        kept["unit"] = unit
        yield store


def test_what_lies_in_one_piece_is_mapped_and_the_rest_is_copied(store):
    for get, expected, nbytes in [
        (lambda: store.get(KEYS, batch="dense"), rows(0), 16 * MIB),
        (lambda: store.get(KEYS[1:], batch="jagged").values(), rows(0)[1:].flatten(), 12 * MIB),
        (lambda: store.get("c"), rows(0)[2], 4 * MIB),
        (lambda: torch.stack(store.get(["d", "odd", "a", "a"])[::2]), rows(0)[[3, 0]], 12 * MIB),
        (lambda: store.get(KEYS[::-1], batch="dense"), rows(0).flip(0), 0),
        (lambda: store.get(KEYS, out=torch.empty_like(rows(0))), rows(0), 0),
    ]:
        assert torch.equal(get(), expected) and mapped() == nbytes


def test_a_result_is_private_and_outlives_its_value_and_its_unit(store):
    first, second = (store.get(KEYS, batch="dense") for _ in range(2))
    first[0, 0] = -1
    assert torch.equal(second, rows(0)) and store.get("a")[0] == 0
    store.delete(KEYS)
    store.put(rows(5), keys=KEYS)
    kept.pop("unit").kill()
    if (child := os.fork()) == 0:
        os._exit(int(not np.array_equal(second.numpy()[1], np.arange(MIB, 2 * MIB))))
    assert os.waitpid(child, 0)[1] == 0 and torch.equal(second, rows(0))


def test_readers_that_keep_their_results_leave_the_store_its_whole_capacity(store):
    results = []
    for mark in range(1, 7):
        results.append(store.get(KEYS, batch="dense"))
        store.delete(KEYS)
        store.put(rows(mark), keys=KEYS)
    assert used(store) == [16 * MIB + 7]
    assert all(torch.equal(result, rows(mark)) for mark, result in enumerate(results))
    # Once they keep as much as the capacity they are given copies, until they let go.
    assert mapped() == 0
    results.clear()
    store.delete(KEYS)
    store.put(rows(9), keys=KEYS)
    assert torch.equal(store.get(KEYS, batch="dense"), rows(9))
