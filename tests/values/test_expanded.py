"""Tensors whose elements share memory cross, and arrive, as small as they are."""

import pickle
import random

import numpy as np
import pytest
import torch

import tensorway as tw


def grid(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)


# Each with the number of its distinct elements.
EXPANDED = {
    "rows": (lambda: grid(1, 300).expand(200, -1), 300),
    "scalar": (lambda: torch.tensor(3.0).expand(100, 100), 1),
    "turned, with gaps": (lambda: grid(40, 60)[::2, 5:35].t()[:, None].expand(-1, 50, -1), 600),
    "windows": (lambda: grid(3000)[7:].unfold(0, 100, 3), 2992),
    "windows, expanded": (lambda: grid(600)[::2].unfold(0, 50, 1).expand(4, -1, -1), 300),
    "array": (lambda: np.broadcast_to(grid(60, 1, 4).numpy()[::-1], (3, 60, 50, 4)), 240),
}
each_kind = pytest.mark.parametrize(("make", "distinct"), EXPANDED.values(), ids=EXPANDED)


def moved():
    return tw.stats().transfers[-1].nbytes


def held(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.untyped_storage().nbytes()
    low, high = np.lib.array_utils.byte_bounds(tensor)
    return high - low


def zeros(like, dtype="float32"):
    array = np.zeros(like.shape[::-1], dtype).T
    return array if isinstance(like, np.ndarray) else torch.from_numpy(array)


@each_kind
@pytest.mark.parametrize("copy", [True, False])
def test_it_arrives_equal_and_no_larger(make, distinct, copy):
    sent = make()
    for value, find in (sent, lambda got: got), ([sent, sent[:]], lambda got: got[1]):
        with tw.put(value, copy=copy) as ref:
            for options, size in ({}, 4), ({"relay": True}, 4), ({"dtype": "float16"}, 2):
                got = find(tw.get(ref, **options))
                assert type(got) is type(sent) and moved() == held(got) == size * distinct
                assert np.array_equal(got, np.asarray(sent).astype(f"f{size}"))


@each_kind
def test_any_part_of_it_is_right_and_no_larger(make, distinct):
    sent, chance = make(), random.Random(3)

    def index(size):
        start, stop = sorted(chance.randint(0, size) for _ in range(2))
        return chance.choice([slice(start, stop), slice(start, None, 3), slice(None), start % size])

    with tw.put({"x": sent}) as first, tw.put({"x": sent}) as second:
        for ref in [first, tw.merge([first, second])] * 30:
            key = tuple(map(index, sent.shape))
            part, expected = ref["x"][key], sent[(*key, ...)]
            assert part.shape == expected.shape and part.nbytes <= 4 * distinct
            assert np.array_equal(tw.get(part), expected), key
            assert np.array_equal(tw.get(part, out=zeros(expected)), expected), key


@each_kind
def test_it_fills_an_out_of_full_size_with_few_bytes_sent(make, distinct):
    sent = make()
    out = {"a": zeros(sent), "b": zeros(sent), "half": zeros(sent, "float16")}
    with tw.put(dict.fromkeys(out, sent)) as ref:
        tw.get(ref, out=out, dtype="float16")
        assert moved() == 6 * distinct
        with pytest.raises(tw.MismatchError, match="but the value has"):
            tw.get(ref["a"], out=zeros(sent[1:]))
    assert np.array_equal(out["a"], sent) and np.array_equal(out["b"], sent)
    assert np.array_equal(out["half"], np.asarray(sent).astype("float16"))


@each_kind
def test_a_store_keeps_it_small_and_still_makes_batches_of_it(make, distinct):
    sent = make()
    with tw.Store("4MiB") as store:
        store.put({"a": sent, "within": {"x": sent}})
        assert store.stats()[0].used < 8 * distinct + 1024
        assert held(store.get("a")) == held(store.get("within")["x"]) == 4 * distinct
        assert np.array_equal(store.get("a", out=zeros(sent)), sent)
        store.put({"full": zeros(sent), "short": sent[1:]})
        batch = store.get(["a", "full", "a"], batch="dense")
        assert np.array_equal(batch, np.stack([sent, zeros(sent), sent]))
        if isinstance(sent, torch.Tensor):
            rows = store.get(["short", "full", "a"], batch="jagged").unbind()
            assert all(map(torch.equal, rows, [sent[1:], zeros(sent), sent]))


def test_what_arrives_is_private_and_refuses_a_write_that_would_spread():
    row = torch.ones(300)
    sent = {"tensor": row.expand(200, -1), "array": np.broadcast_to(row.numpy(), (200, 300))}
    with tw.put(sent | {"row": row}) as ref:
        got = tw.get(ref)
        with pytest.raises(RuntimeError, match="more than one element"):
            got["tensor"].add_(1)
        with pytest.raises(ValueError, match="read-only"):
            got["array"][0, 0] = 5
        got["tensor"][0].zero_()
        assert got["row"].all() and got["array"].all() and tw.get(ref)["tensor"].all()


def test_parameters_and_lazy_values_may_be_expanded_too():
    conjugate = torch.randn(1, 100, dtype=torch.cfloat).conj().expand(100, -1)
    sent = [torch.nn.Parameter(grid(1, 100).expand(100, -1)), conjugate]
    with tw.put(sent) as ref:
        assert ref.nbytes == 100 * (4 + 8)
        got = tw.get(pickle.loads(pickle.dumps(ref)))
    assert type(got[0]) is torch.nn.Parameter and all(map(torch.equal, got, sent))


def test_a_small_part_of_an_expanded_value_can_be_written_element_by_element():
    for whole in np.broadcast_to(np.arange(900.0), (8, 900)), grid(1, 900).expand(8, -1):
        column = tw.get(tw.put(whole)[:, 5])
        column[0] = -1
        assert column.tolist() == [-1] + [5] * 7


@pytest.mark.parametrize("tied", [False, True])
def test_an_expanded_result_can_be_the_output_of_the_next_get(tied):
    def value(step):
        mask = (grid(1, 900) + step).expand(8, -1)
        return {"mask": mask, "other": mask if tied else mask + 1}

    out = {key: tw.get(tw.put(tensor)) for key, tensor in value(0).items()}
    tw.get(tw.put(value(1)), out=out)
    torch.testing.assert_close(out, value(1), rtol=0, atol=0)
    assert out["mask"].stride() == (0, 1)
