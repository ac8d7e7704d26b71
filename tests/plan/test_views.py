"""Refs that are reshaped, transposed or indexed by lists, and rows of a batch."""

import math
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

import tensorway as tw
from support.processes import Process

SHAPE = (12, 10, 6)


def numbers(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def moved():
    return tw.stats().transfers[-1].nbytes


def any_shape(count, chance):
    shape = []
    for _ in range(chance.randint(0, 3)):
        shape.append(chance.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, chance.choice([count, -1]))


def any_step(shape, chance):
    """A function that does the same to a ref and to a tensor."""
    dim, other = (chance.randrange(len(shape)) for _ in range(2))
    start = chance.randrange(shape[dim])
    length, before = chance.randint(1, shape[dim] - start), [slice(None)] * dim
    new, order = any_shape(math.prod(shape), chance), chance.sample(range(len(shape)), len(shape))
    picked = [chance.randrange(-shape[dim], shape[dim]) for _ in range(chance.randint(1, 9))]
    sliced = slice(start // 2, None, chance.randint(1, 4))
    return chance.choice(
        [
            lambda it: it.reshape(new),
            lambda it: it.reshape(*new),
            lambda it: it.permute(order),
            lambda it: it.transpose(dim, other - len(shape)),
            lambda it: it.narrow(dim, start, length),
            lambda it: it[(*before, sliced)],
            lambda it: it[(*before, picked)],
            lambda it: it[(*before, start)] if len(shape) > 1 else it,
        ]
    )


@pytest.fixture(scope="module", params=["local", "tcp", "turned", "merged", "expanded"])
def tensor(request):
    """A ref, and the tensor that it names."""
    whole = numbers(*SHAPE)
    if request.param == "tcp":
        source = Process(transports="tcp")
        yield source(lambda: tw.put(whole)), whole
        source.close()
        return
    if request.param == "merged":
        corners = [(row, column) for row in (0, 7) for column in (0, 5)]
        boxes = [tw.Shard(whole[r : r + 7, c : c + 5], (r, c, 0), SHAPE) for r, c in corners]
        ref = tw.merge([tw.put(box) for box in boxes])
    elif request.param == "expanded":
        whole = numbers(12, 1, 6).expand(12, 60, 6)
        ref = tw.put(whole)
    else:
        ref = tw.put(whole.mT.contiguous().mT if request.param == "turned" else whole)
    with ref:
        yield ref, whole


def test_any_chain_of_steps_gives_what_torch_does(tensor):
    chance = random.Random(0)
    for _ in range(150):
        part, expected = tensor
        for _ in range(chance.randint(1, 6)):
            step = any_step(expected.shape, chance)
            part, expected = step(part), step(expected)
        part = tw.Ref.from_token(part.to_token())
        assert part.shape == expected.shape, part
        assert torch.equal(tw.get(part), expected), part
        out = torch.zeros(expected.shape[::-1], dtype=torch.float16)
        out = out.permute(*reversed(range(out.ndim)))
        tw.get(part, out=out, dtype="float16")
        assert torch.equal(out, expected.half()), part


def test_interleaved_heads_and_a_rotary_permutation_move_just_their_bytes():
    qkv, q = numbers(4 * 3 * 8, 16), numbers(4 * 8, 16)

    def keys(it):
        return it.view(4, 3, 8, 16)[:, 1].reshape(-1, 16)

    def rotary(it):
        return it.view(4, 4, 2, 16).transpose(1, 2).reshape(32, 16)

    with tw.put({"qkv": qkv, "q": q}) as ref:
        fused = torch.zeros(2, 16, 16)
        halves = [tw.Shard(half, (16, 0), (32, 16)) for half in fused]
        tw.get([keys(ref["qkv"]), rotary(ref["q"])], out=halves)
        assert moved() == fused.nbytes == keys(ref["qkv"]).nbytes
        assert torch.equal(fused, torch.stack([keys(qkv)[16:], rotary(q)[16:]]))
        assert ref.items() == [("qkv", ref["qkv"]), ("q", ref["q"])]
        assert pickle.loads(pickle.dumps(rotary(ref["q"]))) == rotary(ref["q"])


def test_indices_may_be_arrays_tensors_ranges_or_masks():
    whole = numbers(5, 4, 3)
    with tw.put({"t": whole, "a": whole.numpy(), "one": torch.tensor(2.0)}) as ref:
        for key in np.array([4, 0]), torch.tensor([1, 1]), range(4, 0, -2), whole[:, 0, 0] > 20, []:
            assert torch.equal(tw.get(ref["t"][key]), whole[key])
        assert torch.equal(tw.get(ref["t"][..., [3, 0], 1]), whole[..., 1][:, [3, 0]])
        assert np.array_equal(tw.get(ref["a"].transpose(0, 2)[[2, 0]]), whole.numpy().T[[2, 0]])
        assert tw.get(ref["one"].reshape(1, 1)).tolist() == [[2]]
        assert tw.get(ref["t"][:1, 2, 1].reshape(())) == whole[0, 2, 1]
        assert tw.get(ref["t"][:0].reshape(3, 0)).shape == (3, 0)


def test_a_uint8_index_is_a_mask_in_torch_and_a_list_in_numpy():
    whole, key = numbers(4, 2), torch.tensor([1, 0, 0, 2], dtype=torch.uint8)
    with tw.put((whole, whole.numpy(), TensorDict({"x": whole}, [4]))) as ref:
        assert torch.equal(tw.get(ref[0][key]), whole[[0, 3]])
        assert torch.equal(tw.get(ref[2][key])["x"], whole[[0, 3]])
        assert np.array_equal(tw.get(ref[1][key.numpy()]), whole[[1, 0, 0, 2]])


def test_a_list_beside_an_integer_orders_dimensions_as_the_tensors_library_does():
    at, picked = np.s_, [2, 0, 1]
    keys = at[0, :, picked], at[:, 0, picked], at[:, picked, :, 1], at[0, ..., picked]
    for whole in numbers(3, 3, 3, 3), numbers(3, 3, 3, 3).numpy():
        with tw.put(whole) as ref:
            for key in *keys, at[:, :, 1, ..., picked], at[picked, :, 0], at[1:, 1::2, picked]:
                assert tw.get(ref[key]).tolist() == whole[key].tolist(), key


def test_a_range_is_a_key_of_a_dict_and_indices_of_a_tensor():
    whole = numbers(4, 3)
    with tw.put({range(2): whole, ("rows", range(3)): "note"}) as ref:
        part = ref[range(2)][range(3, 0, -2), 1:]
        for each in part, tw.Ref.from_token(part.to_token()):
            assert torch.equal(tw.get(each), whole[[3, 1], 1:])
        assert tw.get(ref["rows", range(3)]) == "note"


def test_a_long_list_of_indices_leaves_no_memory_behind():
    whole = numbers(20_000, 2)
    order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
    with tw.put(whole) as ref:
        tw.get(ref[[1, 0]])
        tracemalloc.start()
        try:
            assert torch.equal(tw.get(ref[order]), whole[order])
            left, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert left < 1 << 20


def test_a_view_of_one_shard_has_only_the_elements_of_that_shard():
    whole = numbers(8, 6)
    with tw.put(tw.Shard(whole[4:], (4, 0), (8, 6))) as ref:
        assert torch.equal(
            tw.get(ref.reshape(2, 2, 12)[1].transpose(0, 1)), whole[4:].view(2, 12).T
        )
        with pytest.raises(tw.MismatchError, match="outside the one shard"):
            tw.get(ref.reshape(-1)[23:])


def test_a_step_that_cannot_be_taken_is_named():
    with tw.put({"w": numbers(4, 6)}) as ref:
        w = ref["w"]
        for part, message in [
            (w.reshape(5, -1), r"ref\['w'\].reshape\(5, -1\) does not fit the 24 elements"),
            (w.reshape(-1, -1), "does not fit"),
            (w.reshape(-4, -6), "does not fit"),
            (w.transpose(0, 2), r"names a dimension that a shape of \[4, 6\] does not have"),
            (w.permute(0, 0), "does not name each dimension"),
            (w.narrow(1, 4, 3), r"narrow\(1, 4, 3\) is out of range"),
            (w[[0, 4]], r"\[\[0, 4\]\] has 4, which is out of range"),
            (w[[True, False]], "is a mask of 2"),
            (w[[0], [1]], "more than one list"),
            (ref.reshape(24), "needs a dense tensor, not a dict"),
            (ref[[0]], "does not exist"),
        ]:
            with pytest.raises(tw.MismatchError, match=message):
                tw.get(part)
        with pytest.raises(TypeError, match="takes integers"):
            w.view(torch.int32)


def batch():
    entries = {
        "ids": numbers(8, 100).long(),
        "uid": NonTensorStack(*"abcdefgh"),
        "inner": {"logp": numbers(8, 3, 2), "note": "the same for all"},
        "reward": numbers(8),
        "positions": numbers(1, 1000).expand(8, -1),
    }
    return TensorDict(entries, [8]).lock_()


ROWS = [slice(2, 6), slice(None, None, 3), [7, 0, 0, 3], np.array([-1]), 5, range(6, 0, -2)]


@pytest.mark.parametrize("rows", ROWS, ids=str)
def test_rows_of_a_batch_are_a_batch(rows):
    expected = batch()[list(rows) if isinstance(rows, range) else rows]
    with tw.put({"batch": batch(), "other": numbers(9)}) as ref:
        part = ref["batch"][rows]
        got = tw.get(part)
        assert got.batch_size == part.shape == expected.batch_size == got["inner"].batch_size
        assert list(got.keys()) == list(expected.keys())
        for key in "ids", ("inner", "logp"), "reward", "positions":
            assert torch.equal(got[key], expected[key])
        assert (got["uid"], got["inner", "note"]) == (expected["uid"], expected["inner", "note"])
        assert (
            moved() == sum(got[key].nbytes for key in ["ids", "reward", ("inner", "logp")]) + 4000
        )
        assert torch.equal(tw.get(part["inner"]["logp"]), expected["inner", "logp"])

        out = expected.exclude("uid", ("inner", "note")).apply(
            lambda it: torch.zeros(it.shape).to(it)
        )
        assert tw.get(part, out=out)["ids"].data_ptr() == out["ids"].data_ptr()
        assert all(torch.equal(it, expected[key]) for key, it in out.items(True, True))


def test_rows_of_rows_and_rows_that_a_batch_does_not_have():
    with tw.put(batch()) as ref:
        got = tw.get(ref[1:7][[4, 0]], dtype="bfloat16")
        assert got["uid"] == ["f", "b"] and got["reward"].dtype == torch.bfloat16
        assert got["reward"].tolist() == [5, 1] and tw.get(ref[8:]).batch_size == (0,)
        assert tw.get(ref[2:4]["uid"]).tolist() == ["c", "d"]
        for part in ref[[8]], ref[:2][2], ref[0][0]:
            with pytest.raises(tw.MismatchError, match=r"out of range|too many indices"):
                tw.get(part)


@tensorclass
class Rollout:
    reward: torch.Tensor


def test_rows_of_jagged_entries_and_of_a_tensorclass():
    pieces = [numbers(length) for length in (3, 1, 4, 2)]
    tokens = torch.nested.nested_tensor(pieces, layout=torch.jagged)
    value = (
        TensorDict({"tokens": tokens, "reward": numbers(4)}, [4]),
        Rollout(numbers(4), batch_size=[4]),
    )
    with tw.put(value) as ref:
        for rows, picked in ([3, 0], [3, 0]), (slice(1, 3), [1, 2]), (slice(0), []):
            got, rollout = tw.get([ref[0][rows], ref[1][rows]])
            assert got["reward"].tolist() == rollout.reward.tolist() == picked
            assert type(rollout) is Rollout and rollout.batch_size == (len(picked),)
            assert got["tokens"].values().tolist() == [n for at in picked for n in pieces[at]]
            assert got["tokens"].offsets().diff().tolist() == [len(pieces[at]) for at in picked]
    tied = TensorDict({"tokens": tokens, "ends": torch.zeros(4)}, [4])
    tied["tokens"] = torch.nested.nested_tensor_from_jagged(tied["ends"], torch.arange(5))
    with tw.put(tied) as ref, pytest.raises(tw.MismatchError, match="also an entry of its batch"):
        tw.get(ref[:2])


@pytest.mark.parametrize("rows", [[0, 1], [2, 0], [1], []], ids=str)
def test_rows_of_jagged_entries_keep_their_ragged_dimension_and_shared_offsets(rows):
    offsets = torch.tensor([0, 4, 8, 11])
    a, b = (
        torch.nested.nested_tensor_from_jagged(numbers(3, 11) + n, offsets, jagged_dim=2)
        for n in range(2)
    )
    other = torch.nested.nested_tensor_from_jagged(numbers(6), torch.tensor([0, 1, 3, 6]))
    with tw.put(TensorDict({"a": a, "inner": {"b": b}, "other": other}, [3])) as ref:
        for part in ref[rows], ref[[2, 1, 0]][[2 - row for row in rows]]:
            got = tw.get(part)
            assert got["a"].shape[:2] == (len(rows), 3)
            assert got["a"].offsets().diff().tolist() == [[4, 4, 3][row] for row in rows]
            assert got["other"].offsets().diff().tolist() == [row + 1 for row in rows]
            expected = torch.cat([torch.empty(3, 0), *((a * b).unbind()[row] for row in rows)], 1)
            assert torch.equal((got["a"] * got["inner", "b"]).values(), expected)


@pytest.mark.parametrize("copy", [True, False])
def test_a_consolidated_batch_has_parts_rows_and_casts(copy):
    a, b = numbers(4, 3) + 0.001, numbers(4).long()
    made = TensorDict({"a": a, "inner": {"b": b, "note": "text"}}, [4]).consolidate()
    for value in made, pickle.loads(pickle.dumps(made)):
        with tw.put(value, copy=copy) as ref, tw.put(value, dtype="bfloat16") as cast:
            assert torch.equal(tw.get(ref["a"]), a) and moved() == a.nbytes
            got = tw.get(ref[[3, 1]])
            assert torch.equal(got["a"], a[[3, 1]]) and got["inner", "b"].tolist() == [3, 1]
            for got in tw.get(cast), tw.get(ref, dtype="bfloat16"):
                assert got["a"].dtype == torch.bfloat16 and torch.equal(got["a"], a.bfloat16())
                assert torch.equal(got["inner", "b"], b) and got["inner", "note"] == "text"
        assert value.is_consolidated()


def test_a_lazy_stack_moves_whole_and_gives_its_rows():
    whole = numbers(4, 5)
    with tw.put(lazy_stack([TensorDict({"x": row}) for row in whole])) as ref:
        assert torch.equal(tw.get(ref[[3, 1]])["x"], whole[[3, 1]]) and moved() == whole.nbytes
