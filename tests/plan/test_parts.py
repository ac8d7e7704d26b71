"""Refs to parts of a value, and casts on the way."""

import argparse
import dataclasses
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorway as tw
from support.processes import Process


@dataclasses.dataclass
class Step:
    number: int
    grad: torch.Tensor


def value():
    torch.manual_seed(0)
    big = torch.randn(700, 300)
    return {
        "wte": big,
        "head": big,
        "turned": torch.randn(300, 700).t(),
        "gaps": torch.randn(700, 600)[:, ::2],
        "layers": [{"w": torch.randn(40, 30, 20).permute(2, 0, 1), "name": "first"}, (1, 2)],
        "array": np.random.default_rng(0).random((300, 400), np.float32)[::-1],
        "ids": torch.arange(50_000),
        "step": Step(7, torch.randn(9)),
        "batch": TensorDict({"obs": torch.randn(4, 3)}, [4]),
        "sparse": torch.eye(5).to_sparse(),
        (1, 2): torch.tensor(3.5),
    }


@pytest.fixture(scope="module", params=["local", "shm", "shm lent", "tcp", "tcp lent"])
def ref(request):
    path, _, lent = request.param.partition(" ")
    if path == "local":
        with tw.put(value(), copy=False) as ref:
            yield ref
        return
    source = Process(transports=path)
    yield source(lambda: tw.put(value(), copy=not lent))
    source.close()


def moved():
    return tw.stats().transfers[-1].nbytes


def bits(tensor):
    return torch.as_tensor(
        np.ascontiguousarray(tensor) if isinstance(tensor, np.ndarray) else tensor
    ).view(torch.int16)


def test_any_slice_of_any_layout_moves_just_its_bytes(ref):
    whole, chance = value(), random.Random(1)

    def index(size):
        start, stop = sorted(chance.randint(-size, size) % (size + 1) for _ in range(2))
        choices = [
            slice(start, stop),
            slice(start - size, None, 3),
            slice(None),
            start % size - size,
        ]
        return chance.choice(choices)

    for path in [["wte"], ["turned"], ["gaps"], ["array"], ["layers", -2, "w"]] * 12:
        part, expected = ref, whole
        for key in path:
            part, expected = part[key], expected[key]
        for _ in range(chance.randint(1, 2)):
            key = tuple(map(index, expected.shape[: chance.randint(0, expected.ndim)]))
            part, expected = part[key], expected[(*key, ...)]
            if 0 in expected.shape:
                break
        received = tw.get(part)
        assert type(received) is type(expected) and moved() == expected.nbytes
        assert np.array_equal(received, expected), part
        assert (part.shape, part.dtype, part.nbytes) == (
            expected.shape,
            expected.dtype,
            expected.nbytes,
        )


def test_a_part_may_be_a_container_or_anything_else(ref):
    whole = value()
    layers = tw.get(ref["layers"])
    assert moved() == layers[0]["w"].nbytes == ref["layers"].nbytes
    assert torch.equal(layers[0]["w"], whole["layers"][0]["w"])
    assert (layers[0]["name"], layers[1]) == ("first", (1, 2))
    assert (tw.get(ref["step"]["number"]), moved()) == (7, 0)
    assert torch.equal(tw.get(ref["step"]).grad, whole["step"].grad) and moved() == 36
    assert (tw.get(ref["batch"]) == whole["batch"]).all() and moved() == 48
    assert torch.equal(tw.get(ref["sparse"]).to_dense(), torch.eye(5))
    assert tw.get(ref[1, 2]) == 3.5
    assert torch.equal(tw.get(ref["wte"][..., 3]), whole["wte"][:, 3])


def test_keys_shapes_and_dtypes_fetch_no_tensor(ref):
    fresh = pickle.loads(pickle.dumps(ref))
    assert fresh.keys() == list(value())
    assert moved() == 0
    assert fresh["layers"].keys() == [0, 1] and fresh["step"].keys() == ["number", "grad"]
    assert (fresh["ids"].shape, fresh["ids"].dtype) == ((50_000,), torch.int64)
    assert fresh["sparse"].shape == (5, 5) and not hasattr(fresh["layers"], "shape")


def test_q_k_and_v_land_in_one_fused_weight_in_one_transfer(ref):
    whole, fused = value(), torch.zeros(100, 3 * 50 + 1)
    names = ["wte", "turned", "gaps"]
    tw.get([ref[name][:100, 50:100] for name in names], out=fused[:, :150].split(50, 1))
    assert torch.equal(fused[:, :150], torch.cat([whole[name][:100, 50:100] for name in names], 1))
    assert not fused[:, 150].any()
    assert (tw.stats().transfers[-1].values, moved()) == (1, 3 * 100 * 50 * 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_halves_the_bytes_and_leaves_other_dtypes_alone(ref, dtype):
    whole = value()
    for name in "wte", "turned", "gaps":
        received = tw.get(ref[name][1:, 3:], dtype=dtype)
        assert torch.equal(bits(received), bits(whole[name][1:, 3:].to(dtype)))
        assert moved() == received.nbytes
    assert torch.equal(tw.get(ref["ids"], dtype=dtype), whole["ids"])
    out = torch.zeros(700, 300, dtype=dtype), torch.zeros(700, 300)
    tw.get([ref["wte"], ref["head"]], out=out, dtype=str(dtype))
    assert torch.equal(out[0], whole["wte"].to(dtype)) and torch.equal(out[1], whole["wte"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_rounds_as_torch_does(dtype):
    # Every sign, exponent and kept mantissa, with dropped bits at and around halfway.
    low = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    patterns = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | np.array(low, np.uint32)
    numbers = torch.from_numpy(patterns.view(np.float32).ravel()[:-3])
    with tw.put({"w": numbers, "tied": numbers, "step": 3}) as ref:
        received = tw.get(ref, dtype=dtype)
    expected, nan = numbers.to(dtype), numbers.isnan()
    assert torch.equal(bits(received["w"])[~nan], bits(expected)[~nan])
    assert received["w"][nan].isnan().all()
    assert received["tied"].data_ptr() == received["w"].data_ptr() and received["step"] == 3


def test_arrays_are_cast_too_where_numpy_has_the_type():
    array = np.linspace(-70000, 70000, 999, dtype=np.float32)
    with tw.put({"a": array}) as ref, np.errstate(over="ignore"):
        assert np.array_equal(tw.get(ref, dtype=np.float16)["a"], array.astype(np.float16))
        with pytest.raises(tw.MismatchError, match=r"value\['a'\] is a numpy array"):
            tw.get(ref, dtype="bfloat16")
        with pytest.raises(tw.ConfigError, match="only to float32, bfloat16 or float16"):
            tw.get(ref, dtype=torch.int8)
        with pytest.raises(
            tw.MismatchError, match=r"is float16 \[999\], but the value has float32"
        ):
            tw.get(ref["a"], out=np.zeros(999, np.float16))


def test_a_part_that_does_not_exist_is_named():
    with tw.put(value()) as ref:
        for part, message in [
            (ref["wet"], r"ref\['wet'\] does not exist: ref has the keys 'wte', 'head'"),
            (ref["layers"][2], r"ref\['layers'\]\[2\] does not exist"),
            (ref["step"]["number"][0], "is a int"),
            (ref["wte"][700], r"ref\['wte'\]\[700\] is out of range for a shape of \[700, 300\]"),
            (ref["wte"][0, :, 0], r"\[0, :, 0\] has too many indices"),
            (ref["wte"][::-1], "slices that go forwards"),
            (ref["wte"][[1.5, 2]], "takes only integers"),
            (ref["wte"][None], "takes only integers"),
            (ref[:2], r"ref\[:2\] does not exist"),
        ]:
            with pytest.raises(tw.MismatchError, match=message) as caught:
                tw.get(part)
            assert isinstance(pickle.loads(pickle.dumps(caught.value)), KeyError)


def test_a_part_survives_pickling_and_a_token_and_no_damage_goes_unseen():
    with tw.put(value()) as ref:
        part = ref["layers"][0]["w"][..., np.int64(3), 2:9:2]
        for copy in pickle.loads(pickle.dumps(part)), tw.Ref.from_token(f'"{part.to_token()}"\n'):
            assert copy == part != ref and hash(copy) == hash(part)
            assert torch.equal(tw.get(copy), value()["layers"][0]["w"][..., 3, 2:9:2])
        token = part.to_token()
        for length in range(len(token)):
            with pytest.raises(tw.MismatchError, match="not a valid"):
                tw.Ref.from_token(token[:length])


def test_parts_of_a_value_count_as_one_reader_and_release_the_whole():
    ref = tw.put(value(), readers=2)
    tw.get([ref["wte"][:3], ref["ids"]], done=True)
    assert tw.get(ref["ids"][5]) == 5
    ref["wte"].release()
    with pytest.raises(tw.ReleasedError):
        tw.get(ref["ids"])


def test_a_wait_that_times_out_says_who_has_finished(spawn):
    import asyncio

    reader, waiter = spawn(), spawn()
    with tw.put(np.ones(3), readers=3) as ref:
        reader(tw.get, ref, done=True)
        for wait in (
            lambda: ref.wait(0.01),
            lambda: waiter(ref.wait, 0.01),
            lambda: asyncio.run(ref.wait_async(0.01)),
        ):
            with pytest.raises(
                tw.DeadlineError, match=f"1 of 3 readers have finished: .* pid {reader.pid}$"
            ):
                wait()


@pytest.mark.parametrize(
    "holder",
    [Step(1, torch.ones(2)), OrderedDict(w=torch.ones(2)), torch.nn.Parameter(torch.ones(2))],
    ids=type,
)
def test_a_part_brings_the_tensors_that_are_attributes_within_it(holder):
    holder.extra = torch.full((2,), 7.0)
    with tw.put({"part": [holder], "tied": holder.extra}) as ref:
        assert tw.get(ref["part"])[0].extra.tolist() == [7, 7]


class Derived:
    """It is pickled without what it can compute."""

    def __init__(self, weight):
        self.__setstate__(weight)

    def __getstate__(self):
        return self.weight

    def __setstate__(self, weight):
        self.weight, self.total = weight, weight.sum()


@dataclasses.dataclass
class Cached:
    weight: torch.Tensor
    cache: dict

    def __setstate__(self, state):
        vars(self).update(state)
        self.cache["total"] = self.weight.sum()


def _with_attribute():
    tensor = torch.ones(2)
    tensor.scale = torch.full((3,), 2.0)
    return [tensor]


# How to make each, the bytes in its tensors, and a number that depends on all of those.
HOLDERS = {
    "namespace": (lambda: argparse.Namespace(lr=3), 0, lambda got: got.lr),
    "class": (lambda: {"kind": Step, "dtype": torch.int8, "ids": {1}}, 0, len),
    "module": (lambda: torch.nn.LayerNorm(3), 24, lambda got: got.weight.sum()),
    "attribute": (_with_attribute, 20, lambda got: got[0].sum() + got[0].scale.sum()),
    "object": (lambda: Derived(torch.ones(5)), 20, lambda got: got.total),
    "sparse": (lambda: torch.eye(3).to_sparse(), 60, lambda got: got.to_dense().trace()),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.ones(8), 0.5, 0, torch.qint8),
        8,
        lambda got: got.dequantize().sum(),
    ),
    "jagged": (
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        44,
        lambda got: got.unbind()[1].sum(),
    ),
    "tensordict": (
        lambda: TensorDict({"a": torch.ones(2), "in": {"b": torch.ones(2), "text": "x"}}, [2]),
        16,
        lambda got: got["in", "b"].sum(),
    ),
}


@pytest.mark.filterwarnings("ignore")
def test_a_part_costs_its_own_bytes_whatever_it_and_its_neighbours_hold():
    sent = {name: make() for name, (make, _, _) in HOLDERS.items()}
    with tw.put(Step(sent, torch.ones(1 << 16))) as ref:
        for name, (_, nbytes, digest) in HOLDERS.items():
            assert digest(tw.get(ref["number"][name])) == digest(sent[name]), name
            assert moved() == ref["number"][name].nbytes == nbytes, name


def test_a_part_that_its_holder_computes_brings_the_tensors_of_that_holder():
    with tw.put({"a": Cached(torch.ones(5), {}), "b": torch.ones(99)}) as ref:
        assert tw.get(ref["a"]["cache"])["total"] == 5 and moved() == 20
        assert tw.get(ref["a"]["cache"]["total"]) == 5 and moved() == 20


@pytest.mark.filterwarnings("ignore")
def test_unusual_neighbours_do_not_keep_a_part_from_being_read():
    ones, key = torch.ones(4, 2), torch.nn.Parameter(torch.ones(2))
    sent = {
        "quantized": torch.quantize_per_tensor(ones, 0.5, 0, torch.qint8),
        "channels": torch.quantize_per_channel(
            ones, ones[0], torch.zeros(2).long(), 1, torch.qint8
        ),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "state": {key: {"step": 3 * ones}},
        "plain": [{"w": 2 * ones}],
    }
    with tw.put(sent) as ref:
        assert ref.keys() == list(sent)
        assert torch.equal(tw.get(ref["plain"][np.int64(0)])["w"], 2 * ones)
        assert torch.equal(tw.get(ref["quantized"]).dequantize(), ones)
        assert tw.get(ref["nested"])[1].tolist() == [1] * 3
        ((key, state),) = tw.get(ref, device="cpu")["state"].items()
        assert key.tolist() == [1, 1] and torch.equal(state["step"], 3 * ones)


def test_parts_of_a_tied_tensor_land_in_tied_targets_and_cross_once():
    tied, out, other = np.arange(4.0), np.zeros(4), np.zeros(4)
    with tw.put({"a": tied, "b": tied, "c": tied}) as ref:
        tw.get([ref[key] for key in "abc"], out=[out, out, other])
    assert out.tolist() == other.tolist() == tied.tolist()
    assert tw.stats().transfers[-1].nbytes == tied.nbytes
