"""Whatever the owner of a lent tensor does to it, readers get the bytes that were put or an error,
and nothing crashes."""

import ctypes
import gc
import os
import weakref

import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import eventually

COUNT = 16 << 20  # Large enough that freeing it unmaps it.


def ramp():
    return torch.arange(COUNT, dtype=torch.int32)


def _checks_out(ref):
    return torch.equal(tw.get(ref), ramp())


def _seen_by_numpy():
    tensor = ramp()
    tensor.numpy()
    return tensor


def _received():
    with tw.put(ramp()) as ref:
        return tw.get(ref)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.untyped_storage().resize_(8 * COUNT).fill_(0),
        lambda tensor: setattr(tensor, "data", torch.zeros(3, dtype=torch.int32)),
    ],
    ids=["freed", "grown", "replaced"],
)
def test_readers_get_the_old_bytes_of_a_storage_that_has_moved(change):
    tensor = ramp()
    with tw.put(tensor, copy=False) as ref:
        change(tensor)
        assert _checks_out(ref)


@pytest.mark.parametrize(
    "make", [ramp, _seen_by_numpy, lambda: torch.from_numpy(ramp().numpy()), _received]
)
def test_lent_memory_stays_in_place_and_outlives_a_move(make):
    tensor = make()
    address = tensor.data_ptr()
    with tw.put(tensor, copy=False) as first, tw.put(tensor, copy=False) as second:
        assert tensor.data_ptr() == address
        tensor.share_memory_().untyped_storage().fill_(0)
        tw.trim()
        assert _checks_out(first) and _checks_out(second)


def test_a_storage_that_is_freed_and_filled_again_can_be_lent_each_time():
    tensor = ramp()
    for step in range(3):
        with tw.put(tensor.fill_(step), copy=False) as ref:
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(4 * COUNT)
            assert (tw.get(ref) == step).all()


def _fused_step(tensor):
    parameter = torch.nn.Parameter(tensor.view(torch.float32))
    parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW([parameter], fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor[123_457:123_458].zero_(),
        lambda tensor: tensor.data.add_(1),
        lambda tensor: tensor.numpy().fill(7),
        lambda tensor: np.from_dlpack(tensor)[COUNT // 2 :].fill(7),
        _fused_step,
    ],
    ids=["torch", "one element", "data", "numpy", "dlpack", "fused optimizer"],
)
def test_a_write_fails_the_get_before_it_touches_its_output(write, caplog):
    tensor = ramp()
    ref = tw.put({"w": tensor}, copy=False, label="weights")
    write(tensor)
    out = {"w": torch.zeros_like(tensor)}
    with pytest.raises(tw.ReleasedError, match="lent it and then written") as caught:
        tw.get(ref, out=out)
    assert not caught.value.out_touched and not out["w"].any()
    eventually(lambda: '("weights") was written' in caplog.text)


def test_a_reader_elsewhere_hears_of_a_write_too(peer):
    view = np.arange(1 << 20)
    ref = tw.put(view[:], copy=False)[5:]
    view.flags.writeable = True
    view += 1
    with pytest.raises(tw.ReleasedError, match="written"):
        peer(tw.get, ref)


def test_writing_other_rows_neither_fails_a_lent_row_nor_copies_its_buffer():
    for buffer in ramp().view(4, -1), ramp().view(4, -1).numpy():
        address = np.asarray(buffer).ctypes.data
        with tw.put(buffer[1], copy=False) as ref:
            buffer[2] = 0
            assert np.asarray(buffer).ctypes.data == address
            assert np.array_equal(tw.get(ref), np.arange(COUNT // 4, COUNT // 2))


def test_pointers_into_a_lent_tensor_follow_it_during_and_after_the_loan():
    tensor = ramp()
    views = np.from_dlpack(tensor), (ctypes.c_int32 * 1).from_address(tensor.data_ptr())
    with tw.put(tensor, copy=False):
        tensor += 1
        assert [view[0] for view in views] == [1, 1]
    gc.collect()
    tensor += 1
    assert [view[0] for view in views] == [2, 2]


def test_lending_costs_the_owner_no_copy_and_no_rights(spawn):
    tensor = ramp()
    gc.collect()  # Earlier tests' results may still be in cycles.
    address, used = tensor.data_ptr(), tw.stats().pool.used
    ref = tw.put(tensor, copy=False, readers=1)
    assert tw.stats().pool.used == used
    assert spawn()(lambda: _checks_out(ref) and ref.done() is None)
    ref.wait()
    assert tensor.add_(1).data_ptr() == address
    tensor.untyped_storage().resize_(0)


def test_lent_bytes_are_freed_with_their_last_holder():
    array = np.zeros(1000)
    alive = weakref.ref(array)
    ref = tw.put(torch.from_numpy(array), copy=False)
    del array
    assert alive() is not None
    del ref
    assert alive() is None


def test_an_inference_tensor_can_be_lent():
    with torch.inference_mode():
        assert _checks_out(tw.put(ramp(), copy=False))


def test_a_lent_array_is_read_only_until_its_last_value_is_released():
    array, fixed = np.zeros((4, 4)), np.zeros(3)
    fixed.flags.writeable = False
    first, second = (tw.put([array.reshape(16), fixed], copy=False) for _ in range(2))
    for ref in first, second:
        with pytest.raises(ValueError, match="read-only"):
            array[1, 2] = 1
        ref.release()
    array[1, 2] = 1
    assert not fixed.flags.writeable


def test_a_lent_array_is_writable_as_soon_as_a_reader_has_finished(spawn):
    """The owner holds the GIL from the release to its write, so no Python thread can help."""
    array, reader = np.zeros(1000), spawn()
    ref = tw.put(array, copy=False, readers=1)
    reader.start(lambda: tw.get(ref, done=True).size)
    ctypes.PyDLL(None).poll((ctypes.c_int * 2)(reader.popen.stdout.fileno(), 1), 1, 60_000)
    array += 1
    assert reader.result() == 1000


def test_a_forked_child_may_write_what_its_parent_has_lent(spawn):
    def parent():
        array = np.zeros(9)
        with tw.put(array, copy=False) as ref:
            if not (child := os.fork()):
                os._exit(not array.flags.writeable)
            return os.waitpid(child, 0)[1], array.flags.writeable, tw.get(ref).sum()

    assert spawn()(parent) == (0, False, 0)


def test_a_lent_array_cannot_be_resized_and_is_let_go_without_another_call(spawn):
    array = np.arange(1000.0)
    ref = tw.put(array[10:], copy=False)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(5, refcheck=False)
    alive = weakref.ref(array)
    gc.disable()
    try:
        del array
        assert tw.get(ref).tolist() == list(range(10, 1000))
        spawn()(ref.release)
        eventually(lambda: alive() is None)
    finally:
        gc.enable()
