"""What a store keeps and gives back."""

import asyncio
import os
import pickle
import re
import sys

import cloudpickle
import numpy as np
import pytest
import torch

import tensorway as tw
from support import ROOT
from support.processes import eventually
from support.samples import MIB
from support.stores import filled, last_path, mapped_stores, used

# So that test processes need not import this module, and with it torch or Ray.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def store():
    with tw.Store("256MiB") as store:
        yield store


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def assert_rows(batch, rows):
    torch.testing.assert_close(list(batch.unbind()), list(rows), rtol=0, atol=0)


def test_the_manuals_example_runs(capsys):
    manual = (ROOT / "docs" / "store.md").read_text()
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "[False, True]\n"


def test_any_value_comes_back_as_it_was_put(store):
    tied = torch.randn(70_000)
    values = {
        "dense": torch.randn(300, 200),
        "transposed": torch.randn(30, 20).t(),
        "sliced": torch.arange(1000)[::7],
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "no rows": torch.empty(0, 3),
        "no columns": torch.empty(3, 0),
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "learning": torch.ones(3, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "nested": {"a": tied, "b": [tied, np.arange(3)]},
        "array": np.arange(24.0).reshape(2, 3, 4).swapaxes(0, 2),
        "big-endian": np.arange(3, dtype=">i4"),
    }
    others = {"": None, "text ✓": "x" * 100_000, "plain": {"lr": 0.1, "steps": [1, 2]}}
    odd = {
        "records": np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")]),
        "objects": np.array([{"a": 1}, None], object),
        "times": np.array(["2020-01-01"], "M8[D]"),
    }
    store.put(values | others | odd)
    keys = [*values, *others, *odd]
    for got in dict(zip(keys, store.get(keys), strict=True)), {k: store.get(k) for k in keys}:
        assert {key: got[key] for key in others} == others
        for key, value in odd.items():
            assert got[key].dtype == value.dtype and got[key].tolist() == value.tolist()
        assert got.pop("big-endian").tobytes() == values["big-endian"].tobytes()
        for key in values.keys() & got.keys():
            assert type(got[key]) is type(values[key])
            torch.testing.assert_close(got[key], values[key], rtol=0, atol=0)
        assert got["learning"].requires_grad
        assert got["nested"]["a"].data_ptr() == got["nested"]["b"][0].data_ptr()


def test_neither_the_writer_nor_a_reader_can_change_what_is_stored(store):
    value = torch.ones(MIB)
    store.put({"a": value})
    value.zero_()
    store.get("a").zero_()
    assert store.get("a").sum() == MIB


@pytest.mark.parametrize("nbytes", [100, 40 * MIB])
def test_a_value_outlives_its_writer(store, peer, nbytes):
    peer(lambda: store.put({"a": np.arange(nbytes // 4, dtype=np.int32), "b": "text"}))
    peer.kill()
    array, text = store.get(["a", "b"])
    assert np.array_equal(array, np.arange(nbytes // 4)) and text == "text"
    assert last_path() == "local"


@pytest.mark.parametrize("width", [3, 50_000])
def test_rows_land_in_one_dense_batch_in_the_order_asked_for(store, peer, request, width):
    rows, keys = np.random.default_rng(0).random((64, width)), [f"k{i}" for i in range(64)]
    store.put(rows[:40], keys=keys[:40])
    store.put(dict(zip(keys[40:], rows[40:], strict=True)))
    order = [*np.random.default_rng(1).permutation(64), 5, 5]
    batch, path = peer(lambda: (store.get([keys[i] for i in order], batch="dense"), last_path()))
    assert np.array_equal(batch, rows[order])
    assert path == ("shm" if "one host" in request.node.name else "tcp")


def test_rows_of_any_length_land_in_one_jagged_batch(store):
    rows = [torch.randn(length, 3) for length in (5, 0, 90_000, 1)]
    store.put(jagged(rows[:3]), keys=["a", "b", "c"])
    store.put({"d": rows[3]})
    batch = store.get(["d", "c", "b", "a"], batch="jagged")
    assert batch.layout is torch.jagged and batch.values().is_contiguous()
    assert_rows(batch, rows[::-1])
    torch.testing.assert_close(store.get("c"), rows[2])


@pytest.mark.parametrize("shapes", [[(3, 4), (3, 9), (3, 0)], [(2, 5, 3), (2, 1, 3)], [(2, 0)] * 2])
def test_a_jagged_batch_may_differ_in_an_inner_dimension(store, shapes):
    rows, keys = [torch.randn(shape) for shape in shapes], list("abc"[: len(shapes)])
    store.put(jagged(rows), keys=keys)
    assert_rows(store.get(keys, batch="jagged"), rows)


def test_a_nested_tensor_with_holes_or_strides_is_stored_row_by_row(store):
    padded = torch.randn(3, 10)
    holes = torch.nested.narrow(padded, 1, 2, torch.tensor([1, 4, 2]), layout=torch.jagged)
    for batch in holes, torch.nested.nested_tensor(list(holes.unbind())):
        store.put(batch, keys=["a", "b", "c"])
        assert_rows(store.get(["a", "b", "c"], batch="jagged"), holes.unbind())


def test_values_land_in_the_callers_memory(store):
    rows, state = torch.randn(2, 4, 30_000), {"w": torch.randn(5), "step": 7}
    store.put({"a": rows[0], "b": rows[1], "state": state, "short": rows[0, :1]})
    out = torch.zeros(30_000, 4, 2).permute(2, 1, 0)
    assert store.get(["a", "b"], out=out) is out and torch.equal(out, rows)

    outs = [torch.zeros(4, 30_000), None, {"w": torch.zeros(5)}]
    first, second, third = store.get(["b", "a", "state"], out=outs)
    assert first is outs[0] and third["w"] is outs[2]["w"] and third["step"] == 7
    torch.testing.assert_close([first, second, third["w"]], [rows[1], rows[0], state["w"]])

    roomy = torch.zeros(9, 30_000)
    batch = store.get(["short", "b"], batch="jagged", out=roomy)
    assert batch.values().data_ptr() == roomy.data_ptr() and not roomy[5:].any()
    assert_rows(batch, [rows[0, :1], rows[1]])
    assert store.get(["short", "a"], out=batch) is batch and torch.equal(roomy[1:5], rows[0])


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (["a", "long"], {"batch": "dense"}, r"'a' is torch.float32 \[2\], and 'long' is .* \[3\]"),
        (["a", "ints"], {"batch": "jagged"}, "'ints' is torch.int64"),
        (["a", "text"], {"batch": "dense"}, "'text' is not a plain tensor"),
        (["a", "square"], {"batch": "jagged"}, r"'square' is torch.float32 \[2, 2\]"),
        (["square", "wide"], {"batch": "jagged"}, r"'wide' is torch.float32 \[3, 3\]"),
        ([], {"batch": "dense"}, "at least one key"),
        (["a", "a"], {"out": torch.zeros(2, 3)}, r"out is .*\[2, 3\].*untouched"),
        (["a", "a"], {"out": torch.zeros(2).expand(2, 2)}, "share memory.*untouched"),
        (["a", "a"], {"out": [torch.zeros(2)] * 2}, "share memory.*untouched"),
        (["a", "a"], {"out": [torch.zeros(2), torch.zeros(3)]}, r"out for 'a' is.*untouched"),
        (["a", "a"], {"out": [torch.zeros(2)]}, "a list of 2"),
        (["a", "long"], {"out": torch.zeros(4), "batch": "jagged"}, "needs 5.*untouched"),
        ("text", {"out": torch.zeros(2)}, "has no tensor.*untouched"),
    ],
)
def test_what_does_not_fit_is_named_and_nothing_is_written(store, keys, options, message):
    shapes = {"a": (2,), "long": (3,), "square": (2, 2), "wide": (3, 3)}
    store.put({key: torch.ones(shape) for key, shape in shapes.items()})
    store.put({"ints": torch.ones(2, dtype=torch.int64), "text": "x"})
    with pytest.raises(tw.MismatchError, match=message) as caught:
        store.get(keys, **options)
    out = options.get("out", [])
    assert not caught.value.out_touched and not any(part.any() for part in out)


def test_presence_follows_puts_and_deletes_and_the_room_comes_back(store):
    store.put({"b": filled(1, MIB), "a": {"x": filled(2, 10)}, "empty": np.empty(0)})
    store.put({"b": filled(3, 2 * MIB)})
    assert store.contains(["a", "nope", "empty"]) == [True, False, True] and "b" in store
    assert store.keys() == ["a", "b", "empty"] and store.stats()[0].values == 3
    store.delete(["a", "empty", "nope"])
    assert used(store) == [2 * MIB] and store.get("b")[-1] == 3
    store.delete("b")
    assert (store.keys(), used(store), store.contains("b")) == ([], [0], False)
    store.put({})
    assert store.get([]) == [] and store.contains([]) == []


def test_every_missing_key_is_named(store):
    store.put({"here": 1})
    absent = ["it's", *(f"gone {index}" for index in range(20))]
    with pytest.raises(KeyError, match=r"does not have 'it\\'s', 'gone 0', .* 13 more") as caught:
        store.get(["here", *absent])
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, tw.Error) and error.keys == absent


def test_a_tensordict_is_a_mapping_like_any_other(store):
    from tensordict import TensorDict

    store.put(TensorDict({"x": torch.ones(2, 3), "y": torch.zeros(2)}, batch_size=2))
    assert store.keys() == ["x", "y"] and store.get("x").shape == (2, 3)


def test_bad_input_is_refused_by_name_and_stores_nothing(store):
    with pytest.raises(TypeError, match=r"'bad'.*value\['f'\]"):
        store.put({"good": torch.ones(1), "bad": {"f": (n for n in ())}})
    with pytest.raises(TypeError, match="must be a string, and this is 7"):
        store.put({7: 1})
    with pytest.raises(TypeError, match="mapping"):
        store.put(torch.ones(2))
    for values, keys in ({1, 2}, ["a", "b"]), ([1, 2], {"a", "b"}), (iter([1]), ["a"]), (1, ["a"]):
        with pytest.raises(TypeError, match="a list of keys and a list or tensor of values"):
            store.put(values, keys=keys)
    with pytest.raises(tw.MismatchError, match="2 keys, but 3 values"):
        store.put(torch.ones(3), keys=["a", "b"])
    with pytest.raises(tw.CapacityError, match="at most 1024 bytes"):
        store.put({"good": 1, "k" * 1025: 1})
    with pytest.raises(tw.CapacityError, match="at most 4194304 keys"):
        store.get(["a"] * (4194304 + 1))
    with pytest.raises(tw.ConfigError, match="'dense', 'jagged'"):
        store.get(["a"], batch="ragged")
    for capacity in 0, -1, "lots":
        with pytest.raises(tw.ConfigError, match="capacity is"):
            tw.Store(capacity)
    assert store.keys() == [] and used(store) == [0]


def test_the_async_twins_leave_the_loop_free():
    async def main(store):
        await store.put_async({"a": filled(1, MIB)})
        waiting = asyncio.create_task(store.put_async({"b": filled(2, MIB)}, wait=True))
        cancelled = asyncio.create_task(store.put_async({"c": filled(3, MIB)}, wait=True))
        assert await store.contains_async(["a", "b"]) == [True, False]
        cancelled.cancel()
        await asyncio.wait([cancelled])
        await store.delete_async("a")
        await waiting
        assert (await store.get_async(["b"], batch="dense")).sum() == 2 * MIB
        assert store.keys() == ["b"]

    with tw.Store(MIB) as store:
        asyncio.run(main(store))


def test_closing_frees_the_memory_for_everyone(spawn):
    host, client = spawn(), spawn()
    store = host(tw.Store, "64MiB")
    client(store.put, {"a": filled(1, MIB)})
    assert mapped_stores(client.pid) == mapped_stores(host.pid) == 1
    assert host(lambda: tw.stats().refs) == []
    store.close()
    store.close()
    eventually(lambda: mapped_stores(client.pid) == mapped_stores(host.pid) == 0)
    for call in (store.get, "a"), (store.put, {"a": 1}), (store.contains, "a"), (store.keys,):
        with pytest.raises(tw.ReleasedError, match="the store has been closed"):
            client(*call)


def test_a_forked_child_uses_its_parents_store(spawn):
    def fork():
        store = tw.Store("8MiB")
        store.put({"parent's": filled(1, MIB)})
        if (child := os.fork()) == 0:
            try:
                store.put({"child's": store.get("parent's") + 1})
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return store.get("child's").sum()

    assert spawn()(fork) == 2 * MIB


@pytest.mark.parametrize("transports", ["tcp", "shm"])
def test_one_transport_is_enough(spawn, transports):
    host, client = spawn(transports=transports), spawn(transports=transports)
    store = host(tw.Store, "64MiB")
    host(store.put, {"a": filled(1, MIB)})
    client(store.put, {"b": filled(2, MIB)})
    for process, path in (host, "local"), (client, transports):
        assert process(lambda: store.get(["a", "b"], batch="dense").sum()) == 3 * MIB
        assert process(last_path) == path


def test_puts_that_wait_for_room_leave_a_thread_for_the_delete_that_makes_it():
    async def main(store):
        store.put({"all": np.zeros(100_000, np.uint8)})
        puts = [store.put_async({str(n): np.ones(9)}, wait=True, timeout=30) for n in range(70)]
        await asyncio.gather(*puts, store.delete_async("all"))
        assert len(store.keys()) == 70

    with tw.Store(100_000) as store:
        asyncio.run(main(store))
