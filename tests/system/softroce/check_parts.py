"""Parts, casts and the store, when every byte between processes must go by RDMA."""

import numpy as np
import pytest

import tensorway as tw
from support.samples import MIB, noise
from system.softroce.vm import PACKET, READER, SOURCE, packets


def matrix():
    return np.arange(MIB, dtype=np.float32).reshape(1024, 1024) / 7


def received(devices):
    return sum(map(packets, devices)) * PACKET


def paths():
    """Of the transfers that carried bytes."""
    return {(one.path, one.fallback) for one in tw.stats().transfers if one.nbytes}


SLICES = [
    np.s_[:],
    np.s_[100:700],
    np.s_[3:900, 40:1000],
    np.s_[5::3, 1::7],
    np.s_[17, 2:5],
]


@pytest.mark.parametrize("copy", [True, False])
def test_parts_strided_slices_and_casts_arrive_intact(fork, copy):
    def read(ref):
        for index in SLICES:
            part, wanted = ref["matrix"][index], matrix()[index] / 4
            np.testing.assert_array_equal(tw.get(part), wanted, strict=True)
            halves = tw.get(part, dtype=np.float16)
            np.testing.assert_array_equal(halves, wanted.astype(np.float16), strict=True)
            tw.get(part, out=(out := np.zeros(wanted.shape[::-1], np.float32).T))
            np.testing.assert_array_equal(out, wanted)
        whole = tw.get(ref, dtype=np.float16)
        np.testing.assert_array_equal(whole["matrix"], (matrix() / 4).astype(np.float16))
        np.testing.assert_array_equal(whole["before"], noise(1, 1001))
        return paths()

    value = {"before": noise(1, 1001), "matrix": matrix() / 4}
    ref, before = fork(SOURCE)(tw.put, value, copy=copy), received(READER)
    assert fork(READER)(read, ref) == {("rdma", None)}
    assert received(READER) - before > 2.5 * sum(matrix()[index].nbytes for index in SLICES)


def test_a_stores_values_arrive_intact_both_ways(fork):
    def batch():
        sizes = {"tiny": 8, "small": 5000, "large": 3 * MIB + 1}
        return {key: noise(size, size) for key, size in sizes.items()} | {
            "cut": matrix()[::2, 3:99]
        }

    def read(store):
        for keys in ["tiny"], list(batch()):
            np.testing.assert_equal(store.get(keys), [batch()[key] for key in keys])
        rows = store.get([str(row) for row in range(199, -1, -1)], batch="dense")
        np.testing.assert_array_equal(rows, matrix()[199::-1])
        return paths()

    def write(store):
        store.put(batch())
        store.put({"tiny": batch()["tiny"]})
        store.put(matrix()[:200], keys=map(str, range(200)))

    unit, before = fork(SOURCE), (received(SOURCE), received(READER))
    store, nbytes = unit(tw.Store, "16MiB"), 3 * MIB + matrix()[:200].nbytes
    fork(READER)(write, store)
    assert unit(paths) == {("rdma", None)} and received(SOURCE) - before[0] > nbytes
    assert fork(READER)(read, store) == {("rdma", None)} and received(READER) - before[1] > nbytes
