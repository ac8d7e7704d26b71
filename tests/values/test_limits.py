"""A value within the stated limits crosses, and one beyond them is refused at once and by name."""

import dataclasses
import gc
import os
import resource
import sys
import threading
from collections import deque

import numpy as np
import pytest

import tensorway as tw
from support.observe import memory
from support.ranks import free_address
from support.samples import MIB


@dataclasses.dataclass
class Box:
    inner: object


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def capped(function, mebibytes=64, seconds=2):
    """Runs `function` with little memory to spare. The kernel ends a process that is too slow."""
    tw.put(0)
    room, used = memory(os.getpid(), "VmData") + mebibytes * MIB, sum(os.times()[:2])
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (int(used) + 1 + seconds,) * 2)
    return function()


BEYOND = {
    "tensors": (lambda: [[np.ones(1)] * 4097] * 4097, "at most 16777216 tensors"),
    "doubling": (lambda: nested(99, lambda x: (x, x), np.ones(1)), "at most 16777216 tensors"),
    "metadata": (lambda: [bytes(600 * MIB) for _ in "ab"], "at most 1 GiB outside its tensors"),
    "lists": (lambda: nested(201, lambda x: [x], np.ones(1)), "at most 200 levels of nesting"),
    "dicts": (lambda: nested(100_000, lambda x: {"a": x}, 0), r"200 levels.* value\['a'\]"),
    "objects": (
        lambda: nested(5000, lambda x: deque([x]), 0),
        "recursion limit of 1000",
    ),
}


@pytest.mark.parametrize("case", BEYOND)
def test_a_value_beyond_a_limit_is_refused_in_little_time_and_memory(spawn, case):
    def refuse():
        make, words = BEYOND[case]
        value, store = make(), tw.Store("1MiB")

        def puts():
            for put in tw.put, lambda value: store.put({"key": value}):
                with pytest.raises(tw.Error, match=words):
                    put(value)
            return tw.get(tw.put("still working"))

        return capped(puts)

    assert spawn()(refuse) == "still working"


def test_the_limit_on_nesting_holds_whatever_pythons_own_is(spawn):
    def refuse():
        sys.setrecursionlimit(1 << 30)
        with pytest.raises(tw.CapacityError, match="200 levels"):
            tw.put(nested(1_000_000, lambda x: [x], 0))

    spawn()(refuse)


@pytest.mark.parametrize(("wrap", "key"), [(lambda x: [x], 0), (Box, "inner")])
def test_the_deepest_value_crosses_whole_in_part_and_into_out(wrap, key):
    out = np.zeros(3)
    with tw.put(nested(200, wrap, np.arange(3.0))) as ref:
        tw.get(ref, out=nested(200, wrap, out))
        inner = nested(199, lambda x: x[0] if key == 0 else x.inner, tw.get(ref[key]))
    assert out.tolist() == inner.tolist() == [0, 1, 2]


def test_shared_containers_and_cycles_cost_no_more_than_their_pickle(spawn):
    def cross():
        clique = [[np.full(1, number)] for number in range(14)]
        for node in clique:
            node += clique
        got = tw.get(tw.put([nested(99, lambda x: [x, x], "leaf"), clique]))
        return got[0][0] is got[0][1], [node[0][0] for node in got[1][5][1:]]

    assert spawn()(capped, cross) == (True, list(range(14)))


def test_a_container_in_several_places_has_its_tensors_in_each():
    layer = {"weight": np.arange(3), "more": [np.arange(2)]}
    block = [layer, layer]
    with tw.put({"first": block, "other": np.ones(1), "deeper": {"second": block}}) as ref:
        assert tw.get(ref["deeper"]["second"][1]["weight"][1:]).tolist() == [1, 2]
        out = {"weight": np.zeros(3, int), "more": [np.zeros(2, int)]}
        tw.get(ref["deeper"]["second"][0], out=out)
    assert (out["weight"].tolist(), out["more"][0].tolist()) == ([0, 1, 2], [0, 1])


@pytest.mark.slow
def test_a_million_tensors_cross_as_one_value(spawn):
    def put():
        ref = tw.put(list(np.arange(1_000_000, dtype=np.int32)[:, None]))
        assert gc.isenabled()
        return ref

    def get():
        return np.array_equal(np.concatenate(tw.get(ref)), np.arange(1_000_000))

    ref = spawn()(capped, put, 2048, 60)
    assert spawn()(capped, get, 1024, 60)


def test_a_key_and_a_groups_name_are_plain_text_in_errors():
    text = "forged\nERROR \x1b[2J\u202e"
    calls = [
        lambda: store.get(text),
        lambda: store.put({text: threading.Lock()}),
        lambda: store.put({text * 100: 0}),
        lambda: store.get([text + "!"], batch="dense"),
        lambda: tw.get(ref[text + "?"]),
        lambda: tw.get(ref, out={text: np.ones(2)}),
        lambda: (group.abort(text), group.barrier()),
    ]
    with (
        tw.Store("1MiB") as store,
        tw.put({text: np.ones(1)}) as ref,
        tw.Group(0, 1, free_address(), name=text) as group,
    ):
        store.put({text + "!": "no tensor"})
        shown = [repr(ref[text]), repr(group)]
        for call in calls:
            with pytest.raises(tw.Error) as raised:
                call()
            shown.append(str(raised.value))
    assert [line for line in shown if "forged" not in line or not line.isprintable()] == []
