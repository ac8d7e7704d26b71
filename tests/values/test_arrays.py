"""numpy arrays and plain Python values, with neither torch nor Ray."""

import collections
import pickle

import numpy as np
import pytest

import tensorway as tw
from support.processes import Process


@pytest.fixture(scope="module")
def mirror():
    process = Process()
    yield process
    process.close()


@pytest.fixture(params=[True, False], ids=["copied", "lent"])
def send(request, mirror):
    """Sends a value to another process and back."""

    def send(value, copy=request.param):
        with tw.put(value, copy=copy) as ref:
            return tw.get(mirror(lambda: tw.put(tw.get(ref), copy=copy, readers=1)), done=True)

    return send


GRID = np.arange(300 * 400, dtype=np.float32).reshape(300, 400)
ARRAYS = {
    "scalar": np.array(3.5),
    "empty": np.empty((3, 0)),
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1, ::-3],
    "broadcast": np.broadcast_to(GRID[0], (5, 400)),
    "big endian": GRID.astype(">f8"),
    "unaligned": np.frombuffer(bytes(range(81)), "i8", offset=1),
    "text": np.array(["a", "bcd"]),
    "no width": np.empty(3, "V0"),
    "dates": np.array(["2020-01-01", "1999-12-31"], "datetime64[D]"),
    "records": np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f8")]),
    "one field": np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f8")])["b"],
    "recarray": np.rec.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
    "objects": np.array([1, "two", None], object),
    "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
}


@pytest.mark.parametrize("sent", ARRAYS.values(), ids=ARRAYS)
def test_an_array_arrives_equal_and_writable(send, sent):
    for received in send(sent), send([sent])[0]:
        assert (type(received), received.dtype, received.shape) == (
            type(sent),
            sent.dtype,
            sent.shape,
        )
        assert received.tolist() == sent.tolist()
        assert received.flags.writeable and received.flags.aligned


def test_an_array_that_was_unpickled_is_cast_like_any_other():
    with tw.put(pickle.loads(pickle.dumps(np.ones(3, np.float32)))) as ref:
        assert tw.get(ref, dtype="float16").dtype == np.float16


def test_fortran_order_is_kept(send):
    assert send(np.asfortranarray(GRID)).flags.f_contiguous


def test_a_mapped_file_arrives_as_an_array(send, tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    assert np.array_equal(send(np.load(tmp_path / "grid.npy", mmap_mode="r")), GRID)


@pytest.mark.parametrize(
    "sent", [None, "text", b"x" * 3_000_000, [], {"a": {1, 2}}, np.float32(2)], ids=type
)
def test_a_value_needs_no_tensor(send, sent):
    assert send(sent) == sent


def test_structure_identity_and_cycles_are_kept(send):
    sent = collections.OrderedDict(a=GRID, same=GRID, view=GRID[:], other=GRID[:5])
    sent["self"] = sent
    received = send(sent)
    assert type(received) is collections.OrderedDict and received["self"] is received
    assert received["a"] is received["same"]
    assert np.shares_memory(received["a"], received["view"])
    assert np.array_equal(received["other"], GRID[:5])


def test_results_are_each_readers_own(mirror):
    source = GRID.copy()
    with tw.put(source) as ref:
        source[:] = 0
        first = tw.get(ref)
        first[:] = 1
        assert np.array_equal(mirror(tw.get, ref), GRID)
        assert np.array_equal(tw.get(ref), GRID) and (first == 1).all()


def test_the_core_imports_and_starts_nothing(spawn):
    def check():
        import os
        import sys

        def held():
            return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")

        import numpy

        before = held()
        import tensorway

        assert held() == before
        assert tensorway.get(tensorway.put([numpy.ones(3)]))[0].sum() == 3
        return {"torch", "ray"} & set(sys.modules)

    assert spawn()(check) == set()
