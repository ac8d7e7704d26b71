"""Rust reads plain tensors by itself. It must find just what the general code in Python finds."""

import collections
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway._plan.unpack import unpack
from tensorway._values import dense, tensors
from tensorway._values.pack import pack


def awkward_tensors():
    grid, marked = torch.arange(24.0).reshape(2, 3, 4), torch.ones(2)
    marked.note = "an attribute"
    plain = [grid, grid.detach(), grid[:1], grid[1], grid.mT, grid[:, ::2], grid.view(torch.int32)]
    plain += [
        grid[0, 0, 0],
        grid[:0],
        torch.ones(0, 3),
        torch.ones(9, 1).t(),
        grid.expand(2, 2, 3, 4),
    ]
    plain += [torch.ones(1).expand(1 << 20), grid.cfloat().conj(), torch.ones(3).share_memory_()]
    return plain, [torch.nn.Parameter(grid), torch.ones(2, requires_grad=True), marked, grid]


def awkward_arrays():
    grid = np.arange(24.0).reshape(2, 3, 4)
    found = [grid, grid.view(), grid[:1], grid.T, grid[::-1], grid[:0], grid.view(np.recarray)]
    found += [grid.astype(kind) for kind in (">i2", "M8[s]", "U3", "f4,u1", object)]
    return [*found, np.array(1), np.broadcast_to(grid, (1 << 10, 2, 3, 4)), grid]


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("compact", [False, True])
def test_a_value_is_split_as_python_alone_would_split_it(lend, compact):
    def split(value):
        meta, memory, keep = pack(value, lend, compact=compact)
        specs, skeleton, places, *rest = pickle.loads(meta)
        # A tensor that has to be copied first lies at a new address each time.
        sizes = [each[1:] for each in memory]
        return specs, skeleton, places, rest, sizes, memory[0], list(map(type, keep))

    plain, others = awkward_tensors()
    mixed = [*plain, *others, *awkward_arrays()]
    for value in plain, mixed, awkward_arrays(), {"all": dict(enumerate(mixed))}:
        with mock.patch.dict(dense.PLAIN_TYPES, clear=True):
            expected = split(value)
        assert split(value) == expected


@pytest.mark.parametrize("name", tensors._DLPACK_TYPES)
def test_a_result_has_its_dtype_and_strides_and_a_storage_of_just_its_bytes(name):
    grid = torch.arange(24).reshape(2, 3, 4).to(getattr(torch, name))
    sent = [grid, grid.mT.clone(), grid[1, 2, 3].clone(), grid[:1].clone().permute(1, 0, 2)]
    for got, expected in zip(tw.get(tw.put(sent)), sent, strict=True):
        torch.testing.assert_close(got, expected, check_stride=True, rtol=0, atol=0)
        storage = got.untyped_storage()
        assert (storage.nbytes(), storage.resizable()) == (expected.nbytes, False)
        assert not got._is_view()


def test_a_result_holds_its_memory_until_any_thread_drops_it():
    with tw.put([torch.ones(1 << 10, 2) * number for number in range(16)]) as ref:
        before, got = tw.stats().pool.used, tw.get(ref)
        view = got[3][5]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(got.clear).result()
        tw.get(ref)[3].fill_(-1)
        assert view.tolist() == [3, 3] and tw.stats().pool.used > before
        del view
        assert tw.stats().pool.used == before


def test_a_spec_that_does_not_fit_its_buffer_is_refused():
    for shape, strides in ((3,), (1,)), ((2,), (-1,)), ((2, 2), (1 << 62, 1)), ((2,), ()):
        meta = pickle.dumps(([("torch", "float32", shape, strides)], None, None))
        with pytest.raises(ValueError, match="do not fit"):
            unpack(meta, [bytearray(8)])


def test_many_targets_are_checked_and_marked_as_written_like_one():
    value = collections.OrderedDict((str(n), torch.full((2, 3), float(n))) for n in range(12))
    value["array"] = np.arange(3)
    out = {key: torch.zeros(2, 3) for key in value} | {"array": np.zeros(3, int)}
    out["1"], read_only = torch.zeros(3, 2).t(), np.zeros(3, int)
    read_only.flags.writeable = False
    (freed := torch.zeros(2, 3)).untyped_storage().resize_(0)
    with tw.put(value) as ref:
        for key, wrong, why in [
            ("array", read_only, "is read-only"),
            ("2", freed, "freed"),
            ("2", torch.zeros(2, 3, dtype=torch.int32), "int32"),
            ("2", out["3"], "overlap|share"),
        ]:
            with pytest.raises(tw.MismatchError, match=why):
                tw.get(ref, out=out | {key: wrong})
        loss = (torch.ones(2, 3, requires_grad=True) * out["4"]).sum()
        tw.get(ref, out=out)
    assert all((out[key] == value[key]).all() for key in value)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class ForksWhenPickled:
    def __reduce__(self):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return tuple, ([gc.isenabled(), bool(os.waitpid(child, 0)[1])],)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was_also_by_a_failure_or_a_fork(spawn, is_enabled):
    def check():
        gc.enable() if is_enabled else gc.disable()
        rows = list(np.zeros((2000, 1)))
        in_parent, in_child = tw.get(tw.put([rows, ForksWhenPickled()]))[1]
        assert (in_parent, in_child, gc.isenabled()) == (False, is_enabled, is_enabled)
        with pytest.raises(TypeError):
            tw.put([rows, (row for row in rows)])
        assert gc.isenabled() == is_enabled

    spawn()(check)
