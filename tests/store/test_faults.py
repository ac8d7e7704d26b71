"""A store that is full, raced, or short of a writer, a reader or a unit."""

import os
import pickle
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorway as tw
from support.processes import eventually, is_sleeping, kept
from support.samples import MIB, endless
from support.stores import filled, is_intact, joined, sealed_noise, used
from tensorway._store import reading


def test_a_full_store_gives_its_numbers_and_keeps_all_that_it_had_and_none_of_the_batch():
    with tw.Store("4MiB") as store:
        store.put({"a": filled(1, 3 * MIB)})
        with pytest.raises(tw.CapacityError, match=r"2 MiB wanted, 3 MiB used.* 4 MiB") as caught:
            store.put({"fits": filled(2, MIB), "a": filled(2, MIB)})
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.used, error.wanted, error.capacity) == (3 * MIB, 2 * MIB, 4 * MIB)
        assert store.keys() == ["a"] and store.get("a").sum() == 3 * MIB
        store.put({"fits": filled(2, MIB)})
        assert used(store) == [4 * MIB]


def test_what_is_beside_a_values_tensors_takes_room_too():
    with tw.Store("1MiB") as store:
        value = {"tensor": np.ones(1), "text": "x" * 600_000}
        store.put({"a": value})
        with pytest.raises(tw.CapacityError):
            store.put({"b": value})
        assert store.get("a")["text"] == value["text"]
        store.delete("a")
        assert used(store) == [0]


def test_a_put_waits_for_room_if_asked_to_and_if_that_could_help(spawn):
    with tw.Store("2MiB") as store:
        store.put({"a": filled(1, 2 * MIB)})
        with pytest.raises(tw.CapacityError, match="3 MiB wanted"):
            store.put({"b": filled(2, 3 * MIB)}, wait=True, timeout=1000)
        with pytest.raises(tw.CapacityError, match="waited"):
            store.put({"b": filled(2, MIB)}, wait=True, timeout=0.3)
        writer = spawn()
        writer(store.contains, "a")
        writer.start(lambda: store.put({"b": filled(2, MIB)}, wait=True))
        eventually(lambda: is_sleeping(writer.pid))
        os.kill(writer.pid, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            writer.result()
        writer.start(lambda: store.put({"c": filled(3, MIB)}, wait=True))
        eventually(lambda: is_sleeping(writer.pid))
        store.delete("a")
        writer.result()
        assert store.keys() == ["c"]


def test_a_put_that_sleeps_past_its_deadline_still_says_that_the_store_is_full(spawn):
    with tw.Store("1MiB") as store:
        store.put({"a": filled(1, MIB)})
        writer = spawn()
        writer(store.contains, "a")
        writer.start(lambda: store.put({"b": filled(2, MIB)}, wait=True, timeout=2))
        eventually(lambda: is_sleeping(writer.pid))
        writer.freeze()
        time.sleep(2)
        writer.thaw()
        with pytest.raises(tw.CapacityError, match="waited"):
            writer.result()


@pytest.mark.slow
def test_churn_of_mixed_sizes_never_has_what_fits_refused():
    random, keys, capacity, index = np.random.default_rng(0), [], 8 * MIB, 1000
    with tw.Store(capacity) as store:
        for step in range(2000):
            nbytes = int(2 ** random.uniform(2, 22))
            while used(store)[0] + nbytes + index > capacity:
                victim = keys.pop(random.integers(len(keys)))
                assert is_intact(store.get(victim))
                store.delete(victim)
            store.put({str(step): sealed_noise(random, nbytes - 4)})
            keys.append(str(step))
        store.delete(keys[::2])
        store.put({"the rest": sealed_noise(random, capacity - used(store)[0] - index)})
        assert capacity - index <= used(store)[0] <= capacity
        assert all(map(is_intact, store.get(store.keys())))


def overwrite(store, first_mark, also_delete):
    """Each version has its own size, and is one byte all through."""
    for mark in range(first_mark, 250, 2):
        store.put({key: filled(mark, 300_000 + mark) for key in "abc"})
        if also_delete:
            store.delete(["b"])


def assert_whole(value):
    assert len(value) == 300_000 + int(value[0]) and value.min() == value.max()


@pytest.mark.parametrize("far", [False, True])
def test_a_read_that_races_overwrites_on_two_units_always_finds_a_whole_value(spawn, request, far):
    if far:
        request.getfixturevalue("hosts")
    writers = spawn(), spawn(host=2 if far else None)
    # There is little more room than for the old batch and two new ones, so it is soon reused.
    store = joined(*(writer(tw.Store, 4 * MIB) for writer in writers))
    store.put({key: filled(0, 300_000) for key in "abc"})
    for mark, writer in enumerate(writers):
        writer.start(overwrite, store, mark, False)
    finished = threading.Thread(target=lambda: kept.update(done=[w.result() for w in writers]))
    finished.start()
    while finished.is_alive():
        assert store.contains(["a", "b", "c"]) == [True] * 3
        assert store.keys() == ["a", "b", "c"]
        values = store.get(["a", "b", "c"])
        assert_whole(values[0])
        assert all(np.array_equal(value, values[0]) for value in values)
    assert kept.pop("done")
    eventually(lambda: [unit.values for unit in store.stats()] == [3, 3])


def test_a_read_that_races_a_delete_finds_the_whole_value_or_none(peer):
    with tw.Store(3 * MIB) as store:
        peer.start(lambda: (overwrite(store, 0, True), store.put({"end": 1})))
        while "end" not in store:
            try:
                assert_whole(store.get("b"))
            except KeyError as error:
                assert error.keys == ["b"]
        peer.result()


def get_after_a_pause(store, keys, out=None):
    """Stops this process between finding the values and reading them, the first time."""
    usual, paused = reading.separately, []

    def pausing(*args, **kwargs):
        if not paused:
            paused.append(os.kill(os.getpid(), signal.SIGSTOP))
        return usual(*args, **kwargs)

    reading.separately = pausing
    return store.get(keys, out=out)


def pause_in_a_get(reader, *args):
    reader.start(get_after_a_pause, *args)
    os.waitpid(reader.pid, os.WUNTRACED)


def test_a_slow_reader_gets_the_value_that_it_found(peer):
    with tw.Store("4MiB") as store:
        store.put({"a": filled(1, MIB)})
        pause_in_a_get(peer, store, "a")
        for mark in 2, 3, 4:
            store.put({"a": filled(mark, MIB)})
        peer.thaw()
        assert np.array_equal(peer.result(), filled(1, MIB))


def test_a_frozen_reader_does_not_keep_a_writer_out_and_then_reads_the_new_value(peer):
    with tw.Store("2MiB") as store:
        store.put({"a": filled(1, MIB)})
        pause_in_a_get(peer, store, "a")
        store.delete("a")
        store.put({"other": filled(2, MIB + 7), "a": filled(3, MIB - 7)})
        peer.thaw()
        assert np.array_equal(peer.result(), filled(3, MIB - 7))


def freeze_in_a_put(writer, store):
    """Stops `writer` while it has room reserved. Its bytes are scattered, so that they are slow."""
    before = sum(used(store))
    writer.start(lambda: store.put({"a": endless()[: 256 * MIB], "b": "new"}))
    while sum(used(store)) == before:
        pass
    writer.freeze()
    assert "b" not in store, "the put ended before the writer was stopped"


def test_a_writer_killed_in_a_put_leaves_no_half_value_and_no_leak(peer):
    with tw.Store("300MiB") as store:
        store.put({"a": filled(1, MIB)})
        freeze_in_a_put(peer, store)
        peer.kill()
        eventually(lambda: used(store) == [MIB])
        assert store.keys() == ["a"] and np.array_equal(store.get("a"), filled(1, MIB))
        store.put({"all the rest": filled(2, 299 * MIB)})


def test_a_frozen_writer_holds_up_nobody_and_its_put_ends_whole(peer):
    with tw.Store("300MiB") as store:
        freeze_in_a_put(peer, store)
        store.put({"other": filled(1, 40 * MIB)})
        peer.thaw()
        peer.result()
        assert np.array_equal(store.get("a"), np.ones(256 * MIB, np.uint8))
        assert (store.get("other") == 1).all()


@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_unit_that_ends_during_a_get_gives_an_error_and_no_wrong_bytes(spawn, peer, end):
    store, reader = peer(tw.Store, "8MiB"), spawn()
    store.put({"a": filled(1, MIB)})
    pause_in_a_get(reader, store, "a", filled(0, MIB))
    peer.kill() if end == "kill" else store.close()
    reader.thaw()
    with pytest.raises(tw.PeerLostError if end == "kill" else tw.ReleasedError) as caught:
        reader.result()
    assert caught.value.keys == ["a"] and caught.value.out_touched


def test_a_frozen_unit_is_named_when_the_time_is_up_and_serves_once_it_thaws(spawn):
    frozen = spawn()
    store = frozen(tw.Store, "8MiB")
    store.put({"a": 1})
    frozen.freeze()
    for call, argument in (store.get, "a"), (store.put, {"b": 2}):
        with pytest.raises(tw.DeadlineError, match=f"the unit in .* pid {frozen.pid}"):
            call(argument, timeout=0.2)
    frozen.thaw()
    assert store.get("a") == 1 and store.keys() == ["a"]


@pytest.mark.parametrize("later", ["put", "get"])
def test_a_delete_that_timed_out_does_not_land_after_a_later_call(spawn, later):
    unit, keys = spawn(), [str(n) for n in range(5000)]
    store = unit(tw.Store, "8MiB")
    for _ in range(10):
        store.put(dict.fromkeys(keys, "old"))
        # With several idle connections, the later call takes another than the first.
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(store.contains, [keys] * 8))
        unit.freeze()
        with pytest.raises(tw.DeadlineError):
            store.delete(keys, timeout=0.02)
        threading.Timer(0.02, unit.thaw).start()
        if later == "put":
            store.put({"0": "new"})
        seen = store.contains(["0", "1"])
        time.sleep(0.03)
        assert store.contains(["0", "1"]) == seen and seen[0] == (later == "put" or seen[1])


@pytest.mark.slow
def test_64_clients_put_get_and_delete_at_once_and_nothing_is_lost_or_wrong(spawn):
    def work(store, name):
        random = np.random.default_rng(name)
        for step in range(12):
            sizes = (2 ** random.uniform(0, 19, 8)).astype(int)
            values = {f"{name}/{step}/{i}": sealed_noise(random, n) for i, n in enumerate(sizes)}
            store.put(values | {"shared": sealed_noise(random, 100_000)}, wait=True)
            *got, shared = store.get([*values, "shared"])
            assert is_intact(shared) and all(map(np.array_equal, got, values.values()))
            store.delete(list(values)[step == 0 :])
        return 0

    def run(store, first):
        children = []
        for name in range(first, first + 32):
            if (child := os.fork()) == 0:
                try:
                    os._exit(work(store, name))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            children.append(child)
        return [os.waitpid(child, 0)[1] for child in children]

    places = [None, 2 if "TENSORWAY_TEST_HOSTS" in os.environ else None]
    store = joined(*(spawn(host=host)(tw.Store, "12MiB") for host in places))
    parents = [spawn(host=host) for host in places]
    for index, parent in enumerate(parents):
        parent.start(run, store, 32 * index)
    assert [parent.result() for parent in parents] == [[0] * 32] * 2
    assert store.keys() == sorted([*(f"{name}/0/0" for name in range(64)), "shared"])
    left = store.get(store.keys())
    assert all(map(is_intact, left)) and [unit.values for unit in store.stats()] == [65, 65]
