"""Casts at a put and at a get, in every direction, and what they leave alone."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import Process

FLOATS = torch.float32, torch.bfloat16, torch.float16


def every(dtype):
    """Each pattern of 16 bits, and so every NaN, infinity, zero and subnormal of the half types."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32).reshape(256, 256)
    return (bits * 65535 if dtype is torch.float32 else bits.short()).view(dtype)


def assert_cast(got, original, dtype):
    expected, nan = original.to(dtype), original.isnan()
    bits = torch.int32 if dtype is torch.float32 else torch.int16
    assert got.dtype == dtype and torch.equal(got.isnan(), nan)
    assert torch.equal(got[~nan].view(bits), expected[~nan].view(bits))


@pytest.fixture(scope="module", params=["shm", "tcp"])
def source(request):
    yield (process := Process(transports=request.param))
    process.close()


@pytest.mark.parametrize("copy", [True, False])
def test_every_direction_converts_as_torch_does_at_a_get_or_at_a_put(source, copy):
    for has, wanted in itertools.product(FLOATS, FLOATS):
        whole = every(has)
        value = {"w": whole, "tied": whole, "turned": whole.T[::2], "ids": torch.arange(3)}
        plain, cast = (source(tw.put, value, copy=copy, dtype=it) for it in (None, wanted))
        assert (cast["w"].dtype, cast["w"].nbytes) == (wanted, whole.numel() * wanted.itemsize)
        for got in tw.get(plain, dtype=wanted), tw.get(cast):
            assert_cast(got["w"], whole, wanted)
            assert_cast(got["turned"], whole.T[::2], wanted)
            assert got["tied"].data_ptr() == got["w"].data_ptr()
            assert torch.equal(got["ids"], value["ids"])
        assert_cast(tw.get(cast["w"][3:, 5::3], dtype=has), whole[3:, 5::3].to(wanted), has)
        plain.release(), cast.release()


def test_with_a_dtype_each_target_gets_its_own():
    outs = [torch.zeros(256, 256, dtype=dtype) for dtype in FLOATS]
    with tw.put(every(torch.bfloat16)) as ref:
        tw.get([ref[:]] * 3, out=outs, dtype="bfloat16")
        with pytest.raises(tw.MismatchError, match=r"is torch.int16 .* has torch.bfloat16"):
            tw.get(ref, out=outs[1].view(torch.int16), dtype="float16")
    for out in outs:
        assert_cast(out, every(torch.bfloat16), out.dtype)


def test_a_put_casts_arrays_lists_shards_and_expanded_tensors():
    array = np.linspace(-9, 9, 24, dtype=np.float32).reshape(4, 6)
    for given in array, array.T, array[::-1, ::2]:
        with tw.put(given, dtype=np.float16) as ref:
            assert np.array_equal(tw.get(ref), given.astype(np.float16))
            assert np.array_equal(tw.get(ref, dtype="float32"), given.astype(np.float16))
            assert tw.get(ref, dtype="bfloat16").dtype == np.float16
    with pytest.raises(tw.MismatchError, match=r"value\['a'\] is a numpy array"):
        tw.put({"a": array}, dtype="bfloat16")
    with pytest.raises(tw.ConfigError, match="only to float32, bfloat16 or float16"):
        tw.put(array, dtype="int8")
    whole = torch.randn(4, 6)
    tensors = [whole, whole[:0], whole[0].expand(5000, 6), torch.nn.Parameter(whole[1].clone())]
    for got, tensor in zip(tw.get(tw.put(tensors, dtype="bfloat16")), tensors, strict=True):
        assert torch.equal(got, tensor.bfloat16()) and type(got) is type(tensor)
    shards = [tw.Shard(whole[at:][:4], (at, 0), (4, 6)) for at in (0, 4)]
    merged = tw.merge([tw.put({"w": shard}, dtype="bfloat16") for shard in shards])
    assert torch.equal(tw.get(merged)["w"], whole.bfloat16())


def test_a_write_to_a_lent_tensor_is_noticed_even_if_the_cast_hides_it():
    tensor = torch.ones(100)
    ref = tw.put(tensor, copy=False, dtype="bfloat16")
    np.from_dlpack(tensor)[0] += 1e-6
    with pytest.raises(tw.ReleasedError):
        tw.get(ref)


def test_fp8_tensors_and_their_scales_travel_as_they_are():
    value = {
        "mlp.weight": torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn),
        "mlp.weight_scale_inv": torch.rand(2),
        "rescale.weight": torch.rand(3),
    }
    stream = tw.Stream(readers=1)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(stream.send, value)
        streamed = dict(stream.items(dtype="bfloat16"))
        sent.result()
    at_put, at_get = tw.put(value, dtype="bfloat16"), tw.put(value)
    for got in tw.get(at_put), tw.get(at_get, dtype="bfloat16"), streamed:
        assert got["mlp.weight"].dtype == torch.float8_e4m3fn
        assert got["mlp.weight"].view(torch.uint8).tolist() == list(range(256))
        assert torch.equal(got["mlp.weight_scale_inv"], value["mlp.weight_scale_inv"])
        assert got["rescale.weight"].dtype == torch.bfloat16
    plain = tw.get(tw.put({"logit_scale": torch.ones(1)}), dtype="bfloat16")
    assert plain["logit_scale"].dtype == torch.bfloat16


@pytest.mark.parametrize("form", [dict, lambda value: iter(value.items())], ids=["dict", "pairs"])
def test_a_stream_keeps_a_scale_that_comes_before_its_fp8_tensor(form):
    value = {
        "q.input_scale": torch.tensor([1.001]),
        "q.bias": torch.tensor([1.001]),
        "q.weight": torch.ones(4 << 20, dtype=torch.uint8).view(torch.float8_e4m3fn),
        "q.weight_scale": torch.tensor([2.001]),
    }
    stream = tw.Stream(bucket="1MiB")
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(stream.send, form(value))
        got = dict(stream.items(dtype="bfloat16"))
        sent.result()
    assert list(got) == list(value)
    for name, expected in (value | {"q.bias": value["q.bias"].bfloat16()}).items():
        assert got[name].dtype == expected.dtype
        assert torch.equal(got[name].view(torch.uint8), expected.view(torch.uint8))


class Quantized:
    def __init__(self, qdata, scale):
        self.qdata, self.scale = qdata, scale


def test_scales_that_are_attributes_travel_as_they_are():
    scale, fp8 = torch.tensor([1.001]), torch.ones(4).to(torch.float8_e4m3fn)
    tagged = fp8.clone()
    tagged.scale = scale.clone()
    value = {"object": Quantized(fp8, scale), "tensor": tagged, "bias": scale.clone()}
    with tw.put(value, dtype="bfloat16") as at_put, tw.put(value) as at_get:
        for got in tw.get(at_put), tw.get(at_get, dtype="bfloat16"):
            assert got["object"].scale.tolist() == got["tensor"].scale.tolist() == scale.tolist()
            assert got["bias"].dtype == torch.bfloat16
    with tw.put(Quantized(None, scale), dtype="bfloat16") as without_fp8:
        assert tw.get(without_fp8).scale.dtype == torch.bfloat16


def test_a_scale_takes_the_type_of_its_out():
    value = {"w": torch.ones(4).to(torch.float8_e4m3fn), "w_scale": torch.tensor([1.001])}
    with tw.put(value) as ref:
        for dtype in FLOATS:
            out = tw.get(ref["w_scale"], out=torch.zeros(1, dtype=dtype), dtype="bfloat16")
            assert torch.equal(out, value["w_scale"].to(dtype))
