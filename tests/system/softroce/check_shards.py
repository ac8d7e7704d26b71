"""Parts, casts and merged values over RDMA."""

import numpy as np
import pytest

import tensorway as tw
from system.softroce.vm import PACKET, packets


def whole():
    return np.random.default_rng(0).random((1024, 1024), np.float32)


@pytest.mark.parametrize("copy", [True, False])
def test_columns_of_shards_are_cast_before_they_cross_the_device(fork, copy):
    def put(at):
        return tw.put(tw.Shard(whole()[at : at + 512], (at, 0), (1024, 1024)), copy=copy)

    def read(part, **options):
        return tw.get(tw.merge(refs)[part], **options), tw.stats().transfers[-1].path

    refs, reader = [fork(["rxe1"])(put, at) for at in (0, 512)], fork(["rxe0"])
    rows, path = reader(read, np.s_[400:700])
    assert np.array_equal(rows, whole()[400:700]) and path == "rdma"
    before = packets("rxe0")
    columns, _ = reader(read, np.s_[:, 100:612], dtype="float16")
    assert np.array_equal(columns, whole()[:, 100:612].astype(np.float16))
    assert 1 <= (packets("rxe0") - before) * PACKET / columns.nbytes < 1.5
