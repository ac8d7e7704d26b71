"""Every tensor that torch can make on a CPU arrives as the same tensor."""

import dataclasses
import threading

import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import Process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype)} - QUANTIZED, key=str
)


@pytest.fixture(scope="module")
def mirror():
    process = Process()
    yield process
    process.close()


def _reflect(ref, copy):
    return tw.put(tw.get(ref, done=True), copy=copy, readers=1)


@pytest.fixture(params=[True, False], ids=["copied", "lent"])
def send(request, mirror):
    """Sends a value to another process and back."""
    copy = request.param
    return lambda value: tw.get(
        mirror(_reflect, tw.put(value, copy=copy, readers=1), copy), done=True
    )


def assert_same(received, sent):
    assert type(received) is type(sent)
    for name in ("dtype", "shape", "layout", "requires_grad", "device"):
        assert getattr(received, name) == getattr(sent, name), name
    assert torch.equal(received.detach().to_dense(), sent.detach().to_dense())


def grid(*shape):
    return torch.arange(np.prod(shape, dtype=int), dtype=torch.float32).reshape(shape)


def test_every_dtype_keeps_every_bit(send):
    raw = torch.randint(0, 256, (6, 32), dtype=torch.uint8)
    received = send([raw.clone().view(dtype) for dtype in DTYPES])
    assert [tensor.dtype for tensor in received] == DTYPES
    assert all(torch.equal(tensor.view(torch.uint8), raw) for tensor in received)


DENSE = {
    "scalar": lambda: torch.tensor(3.5),
    "one element": lambda: grid(5)[::7],
    "empty": lambda: torch.empty(3, 0, 2),
    "offset": lambda: grid(9, 5)[4:],
    "columns": lambda: grid(600, 700)[:, 3:650],
    "steps": lambda: grid(40, 50, 60)[1::2, ::3, ::7],
    "transposed slice": lambda: grid(300, 500)[5:, 7:].t(),
    "expanded": lambda: grid(4, 1).expand(3, 4, 5),
    "overlapping windows": lambda: grid(50).unfold(0, 8, 3),
    "diagonal": lambda: grid(30, 30).diagonal(),
    "conjugate": lambda: torch.randn(4, 5, dtype=torch.cfloat).conj(),
    "negative bit": lambda: torch.randn(4, 5, dtype=torch.cfloat).conj().imag,
    "zero tensor": lambda: torch._efficientzerotensor(3, 4),
    "requires grad": lambda: grid(3, 4).requires_grad_(),
    "not a leaf": lambda: grid(3, 4).requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(grid(3, 4)),
    "frozen parameter": lambda: torch.nn.Parameter(grid(3, 4)[:, 1:], requires_grad=False),
    "from numpy": lambda: torch.from_numpy(np.arange(100_000.0)),
    "in shared memory": lambda: grid(300, 300).share_memory_(),
    "inference": lambda: torch.inference_mode()(grid)(3, 4),
}


@pytest.mark.parametrize("make", DENSE.values(), ids=DENSE)
def test_a_dense_tensor_arrives_equal_and_writable(send, make):
    sent = make()
    for received in send(sent), send({"in": [sent]})["in"][0]:
        assert_same(received, sent)
        received.detach().add_(1)
    assert_same(send(sent), sent)


@pytest.mark.parametrize(
    "sent",
    [
        grid(300, 500).t(),
        grid(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        grid(2, 1, 4, 5).to(memory_format=torch.channels_last),
        grid(2, 3, 4).permute(2, 0, 1),
    ],
)
def test_a_permuted_tensor_keeps_its_strides(send, sent):
    received = send(sent)
    assert_same(received, sent)
    assert received.stride() == sent.stride()


def test_a_slice_costs_only_its_own_bytes():
    with tw.put(grid(1000, 1000)[:, :2]) as ref:
        assert ref.nbytes == 1000 * 2 * 4


OTHER_LAYOUTS = {
    "coo": lambda: grid(4, 6).to_sparse(),
    "coo with grad": lambda: grid(4, 6).to_sparse().requires_grad_(),
    "hybrid coo": lambda: grid(4, 6).to_sparse(1),
    "empty coo": lambda: torch.zeros(4, 6).to_sparse(),
    "csr": lambda: grid(4, 6).to_sparse_csr(),
    "csc": lambda: grid(4, 6).to_sparse_csc(),
    "bsr": lambda: grid(4, 6).to_sparse_bsr(2),
    "bsc": lambda: grid(4, 6).to_sparse_bsc(2),
    "mkldnn": lambda: grid(4, 6).to_mkldnn(),
}


@pytest.mark.parametrize("make", OTHER_LAYOUTS.values(), ids=OTHER_LAYOUTS)
def test_other_layouts_arrive_in_their_layout(send, make):
    assert_same(send(make()), make())


def test_an_uncoalesced_tensor_keeps_its_repeats(send):
    received = send(torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (3,)))
    assert not received.is_coalesced()
    assert received._values().tolist() == [1, 2, 3]


def test_quantized_tensors_keep_their_parameters(send):
    sent = [torch.quantize_per_tensor(grid(4, 8) / 9, 0.25, 1, dtype) for dtype in QUANTIZED]
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0, 1, 2, 3])
    sent.append(torch.quantize_per_channel(grid(4, 8), scales, zeros, 0, torch.quint8))
    for received, tensor in zip(send(sent), sent, strict=True):
        assert (received.dtype, received.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert torch.equal(received.int_repr(), tensor.int_repr())
        assert torch.equal(received.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_tensor_keeps_its_rows(send, layout):
    rows = [grid(3, 2), grid(1, 2), grid(70_000, 2)]
    received = send(torch.nested.nested_tensor(rows, layout=layout))
    assert received.is_nested and received.layout == layout
    assert all(torch.equal(a, b) for a, b in zip(received.unbind(), rows, strict=True))


def test_a_meta_tensor_stays_one(send):
    received = send(torch.empty(1 << 20, 1 << 20, device="meta"))
    assert received.is_meta and received.shape == (1 << 20, 1 << 20)


class Tagged(torch.Tensor):
    pass


def test_subclasses_and_attributes_come_along(send):
    tagged, plain, parameter = grid(3, 4).as_subclass(Tagged), grid(2), torch.nn.Parameter(grid(5))
    for tensor in tagged, plain, parameter:
        tensor.scale = grid(7)
    for received, sent in zip(
        send([tagged, plain, parameter]), [tagged, plain, parameter], strict=True
    ):
        assert_same(received, sent)
        assert_same(received.scale, grid(7))


def test_tied_weights_stay_tied_and_cross_once(send):
    model = torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100, bias=False))
    model[1].weight = model[0].weight
    with tw.put(model.state_dict()) as ref:
        assert ref.nbytes == 100 * 8 * 4
    received = send(model.state_dict())
    received["0.weight"].add_(1)
    assert torch.equal(received["1.weight"], model[0].weight + 1)
    assert received._metadata == model.state_dict()._metadata
    whole = send(model)
    assert whole[0].weight is whole[1].weight
    assert torch.equal(whole(torch.arange(5)), model(torch.arange(5)))


@pytest.mark.parametrize("kind", ["plain", "with attributes", "parameter"])
@pytest.mark.parametrize("copy", [True, False])
def test_distinct_empty_tensors_stay_distinct(kind, copy):
    first, second = torch.empty(0), torch.empty(0)
    if kind == "with attributes":
        first.note = second.note = "an attribute"
    elif kind == "parameter":
        first, second = (torch.nn.Parameter(each, requires_grad=False) for each in (first, second))
    for sent in [first, second], [first, second, first]:
        with tw.put(sent, copy=copy) as ref:
            a, b, *again = tw.get(ref)
        a.resize_(4).fill_(1)
        b.resize_(4).fill_(2)
        assert a.tolist() == [1] * 4 and all(each is a for each in again)


@dataclasses.dataclass
class Sample:
    prompt: str
    tokens: torch.Tensor
    rewards: np.ndarray


def test_a_dataclass_keeps_its_strings_beside_its_tensors(send):
    received = send({"step": 7, "samples": (Sample("héllo", grid(9), np.ones(3)), None)})
    sample = received["samples"][0]
    assert (received["step"], received["samples"][1], sample.prompt) == (7, None, "héllo")
    assert torch.equal(sample.tokens, grid(9)) and sample.rewards.tolist() == [1, 1, 1]


def test_a_tensordict_arrives_whole_and_lands_in_another(send):
    tensordict = pytest.importorskip("tensordict")
    sent = tensordict.TensorDict({"a": grid(4, 3), "inner": {"b": grid(4)}}, batch_size=[4])
    sent["text"] = tensordict.NonTensorStack(*"wxyz")
    received = send(sent)
    assert received.batch_size == (4,) and list(received["text"]) == list("wxyz")
    assert torch.equal(received["inner", "b"], grid(4))
    out = tensordict.TensorDict({"a": torch.zeros(4, 3), "inner": {"b": torch.zeros(4)}}, [4])
    with tw.put(sent) as ref:
        tw.get(ref, out=out)
    assert torch.equal(out["a"], grid(4, 3)) and torch.equal(out["inner", "b"], grid(4))


def _freed():
    tensor = grid(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (threading.Lock, r"value\['a'\]\[1\]\['tokens'\], a lock: cannot pickle"),
        (
            _freed,
            r"value\['a'\]\[1\]\['tokens'\], a Tensor, which has a storage that has been freed",
        ),
    ],
)
def test_what_cannot_be_sent_is_named_by_its_place(make, message, copy):
    before = len(tw.stats().refs)
    with pytest.raises(TypeError, match=message) as raised:
        tw.put({"fine": grid(3), "a": [grid(2), Sample("", make(), np.ones(1))]}, copy=copy)
    assert isinstance(raised.value, tw.Error)
    assert len(tw.stats().refs) == before
