"""Whatever the owner of a lent tensor does to it, readers get the old bytes and nothing crashes."""

import gc
import weakref

import numpy as np
import pytest
import torch
from processes import eventually

import tensorway as tw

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
        lambda tensor: tensor.resize_(2 * COUNT).zero_(),
        lambda tensor: tensor.set_(torch.zeros(3, dtype=torch.int32)),
        lambda tensor: tensor.share_memory_().zero_(),
        lambda tensor: tensor.add_(1),
    ],
    ids=["freed", "grown", "replaced", "moved", "written"],
)
def test_readers_get_the_old_bytes(change):
    tensor = ramp()
    with tw.put(tensor, copy=False) as ref:
        change(tensor)
        assert _checks_out(ref)


@pytest.mark.parametrize(
    "make", [_seen_by_numpy, lambda: torch.from_numpy(ramp().numpy()), _received]
)
def test_memory_that_torch_cannot_resize_outlives_a_move(make):
    tensor = make()
    address = tensor.data_ptr()
    with tw.put(tensor, copy=False) as first, tw.put(tensor, copy=False) as second:
        assert tensor.data_ptr() == address
        tensor.share_memory_().zero_()
        tw.trim()
        assert _checks_out(first) and _checks_out(second)


def test_a_fused_optimizer_step_does_not_tear_a_lent_model():
    model = torch.nn.Linear(300, 300)
    before = model.weight.detach().clone()
    with tw.put(model.state_dict(), copy=False) as ref:
        model(torch.ones(300)).sum().backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
        assert not torch.equal(model.weight, before)
        assert torch.equal(tw.get(ref)["weight"], before)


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
