"""`out=` lands in the caller's memory, and is checked before the first write."""

import collections
import gc
import types

import numpy as np
import pytest
import torch

import tensorway as tw


def model(seed, tied=True):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(900, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 900)
    if tied:
        layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).eval()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_a_state_dict_lands_in_a_models_own_parameters(spawn, transports, copy):
    ref = spawn(transports=transports)(lambda: tw.put(model(1).state_dict(), copy=copy))
    for reader in model(2), model(3, tied=False):
        gc.collect()  # Earlier tests' results may still be in cycles.
        address, used = reader[0].weight.data_ptr(), tw.stats().pool.used
        received = tw.get(ref, out=reader.state_dict())
        assert torch.equal(reader(torch.arange(900)), model(1)(torch.arange(900)))
        assert reader[0].weight.data_ptr() == received["0.weight"].data_ptr() == address
        assert tw.stats().pool.used == used


def test_strided_views_are_filled_and_their_gaps_left_alone():
    parts = [torch.randn(50, 30), torch.randn(30, 50).t()]
    fused = torch.zeros(50, 100)
    with tw.put(parts) as ref:
        tw.get(ref, out=[fused[:, :30], fused[:, 40:70]])
    assert torch.equal(
        fused, torch.cat([parts[0], torch.zeros(50, 10), parts[1], torch.zeros(50, 30)], 1)
    )
    backwards = np.zeros((4, 6))
    with tw.put(np.arange(12.0).reshape(4, 3)) as ref:
        tw.get(ref, out=backwards[::-1, ::2])
    assert backwards[:, 0].tolist() == [9, 6, 3, 0] and not backwards[:, 1::2].any()


def test_a_batch_takes_a_list_with_gaps():
    out = torch.nn.Parameter(torch.zeros(3))
    with tw.put(torch.ones(3)) as a, tw.put({"step": 7, "x": np.ones(2)}) as b:
        first, second = tw.get([a, b], out=[out, None])
        assert first is out and out.tolist() == [1, 1, 1] and second["step"] == 7
        with pytest.raises(tw.MismatchError, match="a list of 2"):
            tw.get([a, b], out=[out])
    assert tw.get([]) == []


def _freed():
    tensor = torch.zeros(2, 3)
    tensor.untyped_storage().resize_(0)
    return tensor


WRONG = {
    "shape": (
        lambda a: {"b": torch.zeros(3, 2)},
        r"out\['b'\] is torch.float32 \[3, 2\], but .* \[2, 3\]",
    ),
    "dtype": (lambda a: {"b": torch.zeros(2, 3).int()}, r"out\['b'\] is torch.int32"),
    "keys": (lambda a: {"c": torch.zeros(2, 3)}, r"out\['c'\] has no .*; out\['b'\] is missing"),
    "array": (lambda a: {"b": np.zeros((2, 3), "f4")}, "is a numpy array"),
    "expanded": (lambda a: {"b": torch.zeros(3).expand(2, 3)}, "elements that share memory"),
    "tied": (lambda a: {"b": a}, r"out\['a'\] and out\['b'\] share memory"),
    "sparse": (lambda a: {"b": torch.zeros(2, 3).to_sparse()}, "not a plain dense tensor"),
    "meta": (lambda a: {"b": torch.zeros(2, 3, device="meta")}, "not a plain dense tensor"),
    "freed": (lambda a: {"b": _freed()}, "has been freed"),
}


@pytest.mark.parametrize(("rest", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_out_is_named_and_nothing_is_written_or_counted(rest, message):
    a = torch.zeros(2, 3)
    with tw.put({"a": torch.ones(2, 3), "b": torch.ones(2, 3)}, readers=1) as ref:
        with pytest.raises(tw.MismatchError, match=f"{message}.*untouched") as raised:
            tw.get(ref, out={"a": a, **rest(a)}, done=True)
        assert not a.any() and not raised.value.out_touched
        assert tw.get(ref)["a"].all()


def test_a_tied_tensor_of_a_dtype_that_torch_cannot_copy_fills_both_targets():
    sent = torch.arange(9, dtype=torch.uint8).view(torch.int4)
    out = [torch.zeros(9, dtype=torch.uint8).view(torch.int4) for _ in range(2)]
    with tw.put([sent, sent.detach()]) as ref:
        tw.get(ref, out=out)
    assert [tensor.view(torch.uint8).tolist() for tensor in out] == [list(range(9))] * 2


def test_a_read_only_array_is_refused():
    with tw.put(np.ones(1)) as ref, pytest.raises(tw.MismatchError, match="out is read-only"):
        tw.get(ref, out=np.frombuffer(bytes(8)))


def test_landing_in_a_lent_tensor_fails_its_readers():
    tensor = torch.zeros(1000)
    with tw.put(tensor, copy=False) as old, tw.put(torch.ones(1000)) as new:
        tw.get(new, out=tensor)
        with pytest.raises(tw.ReleasedError, match="written"):
            tw.get(old)
    assert tensor.all()


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    with tw.put(torch.zeros(3)) as ref:
        tw.get(ref, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


OVERLAPS = {
    "a tied tensor's second target": lambda m: [m[0], m[1], m[1]],
    "an expanded second target": lambda m: [m[0], m[1, :1].expand(3), m[2]],
    "a column and a row": lambda m: [m[:, 1], m[:, 1], m[1]],
    "shifted strides": lambda m: [m.view(-1)[0:6:2], m.view(-1)[0:6:2], m.view(-1)[2:8:2]],
}


@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_targets_that_overlap_are_refused_before_the_first_write(views):
    tied, memory = torch.ones(3), torch.zeros(3, 3)
    value = [tied, tied, 2 * tied]
    with tw.put(value) as ref, pytest.raises(tw.MismatchError, match="share mem"):
        tw.get(ref, out=views(memory))
    with tw.Store("1MiB") as store:
        store.put({"a": value})
        with pytest.raises(tw.MismatchError, match=r"^out\[\d\] .*share mem.*untouched"):
            store.get("a", out=views(memory))
        store.get("a", out=list(apart := torch.zeros(3, 3)))
    assert torch.equal(apart, torch.stack(value))
    assert not memory.any()


def test_the_result_holds_each_target_of_a_tied_tensor():
    tied = torch.full((3,), 1.5)
    out = {"a": torch.zeros(3, dtype=torch.bfloat16), "b": (1, torch.zeros(3))}
    with tw.put({"a": tied, "b": (7, tied)}) as ref:
        got = tw.get(ref, out=out, dtype="bfloat16")
    assert got["a"] is out["a"] and got["b"][1] is out["b"][1] and got["b"][0] == 7
    assert got["a"].tolist() == got["b"][1].tolist() == [1.5] * 3


def test_a_module_and_a_namespace_are_filled():
    value = {"model": model(1), "state": types.SimpleNamespace(ema=torch.ones(3))}
    with tw.put(value) as ref, tw.Store("8MiB") as store:
        store.put({"a": value})
        for get in lambda out: tw.get(ref, out=out), lambda out: store.get("a", out=out):
            out = {
                "model": model(2, tied=False),
                "state": types.SimpleNamespace(ema=torch.zeros(3)),
            }
            get(out)
            assert torch.equal(out["model"](torch.arange(900)), model(1)(torch.arange(900)))
            assert out["state"].ema.all()
        assert torch.equal(tw.get(ref["model"]["2"]["bias"]), model(1)[2].bias)
    with tw.put(model(1).state_dict()) as ref, pytest.raises(tw.MismatchError, match="state_dict"):
        tw.get(ref, out=model(2))


class Box:
    def __init__(self, held):
        self.held = held


class Slotted:
    __slots__ = ("held",)
    __init__ = Box.__init__


def _as_attribute(holder, held):
    holder.held = held
    return holder


HIDDEN = {
    "object": Box,
    "slot": lambda held: Slotted([{"deep": held}]),
    "deque": lambda held: collections.deque([held]),
    "optimizer": lambda held: torch.optim.SGD([held]),
    "attribute of a tensor": lambda held: _as_attribute(torch.ones(1), held),
    "attribute of a dict": lambda held: _as_attribute(collections.OrderedDict(), held),
}


@pytest.mark.parametrize("hide", HIDDEN.values(), ids=HIDDEN)
def test_an_out_with_a_tensor_that_would_be_left_stale_is_refused(hide):
    value = {"w": torch.ones(2), "x": hide(torch.ones(3))}
    out = {"w": torch.zeros(2), "x": hide(torch.zeros(3))}
    with tw.put(value) as ref, tw.Store("1MiB") as store:
        store.put({"a": value})
        for get in lambda: tw.get(ref, out=out), lambda: store.get("a", out=out):
            with pytest.raises(tw.MismatchError, match=r"left as it is.*untouched"):
                get()
    assert not out["w"].any()


def test_objects_and_attributes_that_hide_nothing_of_the_value_are_let_be():
    out = {"w": _as_attribute(torch.zeros(2), torch.zeros(9)), "config": Box(Box)}
    with tw.put({"w": torch.ones(2), "config": Box(7)}) as ref:
        assert tw.get(ref, out=out)["config"].held == 7 and out["w"].all()


def test_one_shared_element_is_found_among_any_number_of_rows():
    rows = 300_000
    table = np.zeros((2 * rows, 4), np.uint8)
    with tw.put({"a": np.ones((rows, 2), np.uint8), "b": np.full((rows, 2), 2, np.uint8)}) as ref:
        with pytest.raises(tw.MismatchError, match=r"out\['a'\] and out\['b'\] share memory"):
            tw.get(ref, out={"a": table[:rows, :2], "b": table[-2 : rows - 2 : -1, 1:3]})
        assert not table.any()
        tw.get(ref, out={"a": table[::2, :2], "b": table[1::2, 1:3]})
    assert table.sum() == 6 * rows


def test_an_error_about_a_list_names_the_key_or_the_label():
    good, memory = torch.zeros(2), torch.zeros(3)
    with tw.put({"q": torch.ones(2), "k": torch.ones(2)}, label="step 7") as ref:
        for refs, out, message in [
            ([ref["q"], ref["k"][:]], [good, memory], r"^out for ref\['k'\]\[:\] is torch.float32"),
            ([ref["q"], ref["k"]], [memory[:2], memory[1:]], r"\['q'\] and .*\['k'\] share"),
            ([ref], [{"q": good}], r"^out for 'step 7'\['k'\] is missing"),
        ]:
            with pytest.raises(tw.MismatchError, match=message):
                tw.get(refs, out=out)
    with tw.Store("1MiB") as store:
        store.put({"q": torch.ones(2), "k": torch.ones(2)})
        with pytest.raises(tw.MismatchError, match=r"^out for 'q' and out for 'k' share memory"):
            store.get(["q", "k"], out=[memory[:2], memory[1:]])
