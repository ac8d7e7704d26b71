"""What arrives is what plain Ray would give, and is the reader's own."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import ray
import torch

import tensorway as tw
from support import jobs
from support.jobs import MIB, SIZE, get, in_job, is_sample, run, sample, shared
from support.observe import memory


@dataclasses.dataclass
class Batch:
    tokens: object
    extra: object = None


class Tagged(torch.Tensor):
    pass


class Slotted:
    __slots__ = ("inner",)


def big(seed=0):
    return torch.from_numpy(sample(seed, 2 * SIZE) % 251).float().reshape(512, -1)


def with_attribute():
    tensor = big()
    tensor.note = {"step": 3}
    return tensor


def cycle():
    value = {"weights": big()}
    value["self"] = Batch(value)
    return value["self"]


def slotted():
    (value := Slotted()).inner = (big(), {3: [sample(1)]})
    return value


def tensordict():
    from tensordict import TensorDict

    return TensorDict({"a": big(), "nested": {"b": big(1).bfloat16()}}, batch_size=[512])


def tied():
    weights, array = big(), sample(2)
    return {"a": weights, "b": weights.detach(), "c": array, "d": array[:], "same": weights}


def many(kind):
    return kind((f"layer.{at}", big(at)[:16].clone()) for at in range(40))


VALUES = {
    "tensor": big,
    "array": lambda: sample(0),
    "dataclass": lambda: Batch(big(), [sample(1), "text", b"bytes", 3.5, None, (1, 2)]),
    "slots": slotted,
    "tensordict": tensordict,
    "cycle": cycle,
    "module": lambda: torch.nn.Sequential(torch.nn.Linear(1100, 1100), torch.nn.BatchNorm1d(9)),
    "state dict": lambda: torch.nn.Transformer(128, 2, 2, 2, batch_first=True).state_dict(),
    "dict of many": lambda: many(dict),
    "ordered dict of many": lambda: many(collections.OrderedDict),
    "list of many": lambda: list(many(dict).values()),
    "tied": tied,
    "subclass": lambda: big().as_subclass(Tagged),
    "attribute": with_attribute,
    "requires grad": lambda: [big().requires_grad_(), big().requires_grad_() * 2],
    "dtypes": lambda: [big().to(it) for it in (torch.bool, torch.bfloat16, torch.complex64)],
    "layouts": lambda: [big().T, big()[:1].expand(600, -1), big()[0, 0], big()[:0], big().cfloat()],
    "sparse": lambda: [big().to_sparse(), torch.empty(1 << 20, device="meta")],
    "array layouts": lambda: [
        sample(0).reshape(64, -1).T,
        sample(0).reshape(8, 8, -1).transpose(1, 0, 2),
        sample(0)[::-2],
        np.broadcast_to(sample(0)[:9], (5, 9)),
        np.array(3.0),
        sample(0).reshape(64, -1, 1)[..., ::-1],
    ],
    "array dtypes": lambda: [
        sample(0).astype(">i4"),
        sample(0).view("datetime64[ns]"),
        sample(0).view([("a", "i4"), ("b", "f4")]),
        np.array(["a", "bc"]),
        np.array([{}, 1], object),
        np.ma.masked_array(sample(1)[:4], [0, 1, 0, 1]),
    ],
}


def described(value, seen=None):
    """All that a program could tell of a value, with which of its parts are one object."""
    seen = {} if seen is None else seen
    if isinstance(value, str | bytes | int | float | type(None) | torch.dtype | torch.Size):
        return value
    if id(value) in seen:
        return "part", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().as_subclass(torch.Tensor)
        bits = None if value.is_meta else dense.flatten().contiguous().view(torch.uint8).numpy()
        strides = value.stride() if value.layout is torch.strided and value.numel() else None
        facts = value.dtype, value.shape, strides, value.requires_grad, value.layout
        return type(value), facts, pickle.dumps(bits), described(vars(value), seen)
    if isinstance(value, np.ndarray):
        facts = value.dtype, value.shape, value.strides
        return type(value), facts, value.tolist() if value.dtype.hasobject else value.tobytes()
    parts = dict(value.items()) if hasattr(value, "items") else {}
    parts |= dict(enumerate(value)) if isinstance(value, list | tuple) else {}
    if isinstance(value, Batch | torch.nn.Module | collections.OrderedDict):
        parts |= vars(value)
    parts |= {"inner": value.inner} if isinstance(value, Slotted) else {}
    return type(value), [(key, described(part, seen)) for key, part in parts.items()]


@pytest.mark.parametrize("route", ["unit", "Ray's store"])
@pytest.mark.parametrize("name", VALUES)
@in_job
def test_a_value_arrives_as_its_pickle_would(name, route):
    def make():
        torch.manual_seed(0)
        return VALUES[name]()

    producer = shared(route, max_restarts=int(route != "unit"))
    got = run(producer, make)
    assert jobs.latest() == (
        ("shm", "a result of Plain.call") if route == "unit" else ("local", "Ray's store")
    )
    assert described(got) == described(pickle.loads(ray.cloudpickle.dumps(make(), 5)))


@pytest.mark.parametrize("route", ["unit", "Ray's store"])
@in_job
def test_each_result_is_private_and_writable(route):
    ref = shared(route, max_restarts=int(route != "unit")).call.remote(tied)
    first, second = get([ref, ref])
    first["a"] += 1
    first["c"][:] = 7
    assert torch.equal(first["same"], big() + 1)
    for value in second, get(ref):
        assert torch.equal(value["a"], big()) and is_sample(value["c"], 2)
    assert torch.equal(first["b"], big()) and is_sample(first["d"], 2)


@in_job
def test_a_reader_on_the_same_host_maps_the_units_memory():
    def read(array):
        return is_sample(array, 0, 8 * MIB), tw.stats().transfers[-1].mapped

    assert run(jobs.actor(), read, ray.put(sample(0, 8 * MIB))) == (True, 8 * MIB)


@in_job
def test_readers_share_a_large_array_in_rays_store_until_they_write():
    ref = ray.remote(num_cpus=0)(lambda: [sample(1, 48 * MIB), sample(2, 64)]).remote()
    ray.wait([ref], timeout=jobs.TIMEOUT)
    before = memory("self", "RssAnon")
    values = [get(ref) for _ in range(4)]
    assert len({int(large.sum()) for large, _ in values}) == 1
    assert memory("self", "RssAnon") - before < 48 * MIB
    values[0][0][:] = values[0][1][:] = 0
    del ref
    get([ray.put(bytes([seed]) * 48 * MIB) for seed in range(3)])  # Ray would reuse free memory.
    assert all(is_sample(large, 1, 48 * MIB) and is_sample(few, 2, 64) for large, few in values[1:])


@in_job
def test_a_put_is_a_snapshot_and_leaves_its_tensors_as_they_were():
    tensor = big()
    refs = [ray.put(tensor), ray.put(tensor[:4])]
    tensor.untyped_storage().resize_(0)
    assert torch.equal(get(refs[0]), big()) and torch.equal(get(refs[1]), big()[:4])


@in_job
def test_a_small_value_stays_as_it_is():
    def small():
        grid = torch.arange(6.0).reshape(2, 3)
        plain = [grid, grid.bfloat16()[None], grid > 2, torch.tensor(3), torch.empty(0, 2)]
        return [*plain, grid.T, grid[1], grid.clone().requires_grad_()]

    row = [0, 1]
    value = {
        "array": sample(0, 4096),
        "tensor": torch.arange(5),
        "more": small(),
        "rows": [row, row],
    }
    context = ray._private.worker.global_worker.get_serialization_context()
    assert b"tensorway" not in context.serialize(value).to_bytes()
    assert context.serialize({"a": [1, 2.5]}).metadata == b"XLANG"
    before = tw.stats().transfers
    got = run(shared("unit"), lambda value: value, value)
    assert tw.stats().transfers == before
    assert is_sample(got["array"], 0, 4096) and not got["array"].flags.writeable
    assert described(got["more"]) == described(pickle.loads(pickle.dumps(small())))
    assert not got["more"][0]._is_view()
    assert got["tensor"].resize_(9)[:5].tolist() == [0, 1, 2, 3, 4]
    assert got["rows"] == [row, row] and got["rows"][0] is not got["rows"][1]


@in_job
def test_a_serializer_of_the_users_own_is_still_used():
    ray.util.register_serializer(np.ndarray, serializer=len, deserializer=str)
    try:
        assert get(ray.put([sample(0)])) == [str(SIZE // 8)]
    finally:
        ray.util.deregister_serializer(np.ndarray)


@in_job
def test_a_value_that_does_not_pickle_raises_rays_error_and_holds_nothing():
    with pytest.raises(TypeError, match="Could not serialize the put value"):
        ray.put([sample(0), ray.put(sample(1)), (it for it in ())])
    assert is_sample(get(ray.put(sample(2))), 2)


@in_job
def test_a_function_that_captures_a_tensor_holds_its_own_bytes():
    tensor, before = big(), jobs.held()
    function = ray.remote(num_cpus=0)(lambda: float(tensor.double().sum()))
    assert get(function.remote()) == float(big().double().sum())
    assert len(jobs.held()) <= len(before)


@in_job
def test_refs_of_tensorways_own_work_beside_them():
    direct = ray.put(big(1), _tensor_transport="tensorway")
    mixed = ray.put([sample(3), tw.put(sample(4), label="counted")])
    first, (array, ref) = get([direct, mixed])
    assert torch.equal(first, big(1)) and is_sample(array, 3) and is_sample(tw.get(ref), 4)
    del direct, mixed, ref
    jobs.eventually(lambda: "counted" not in [each.label for each in tw.stats().refs])
