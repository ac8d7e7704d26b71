"""A store of several units: where values go, and what happens as units die, freeze and join."""

import asyncio
import contextlib
import subprocess
import threading

import numpy as np
import pytest

import tensorway as tw
from support.processes import eventually, on_host
from support.samples import MIB
from support.stores import Authority, filled, joined, mapped_stores, pid_of, used

# A unit is expelled after 12 of these.
TICK = 0.08
KEYS = [f"key {n}" for n in range(60)]


@pytest.fixture
def start(spawn):
    """Gives a store with a unit on each of `hosts`, its authority, and the units' processes."""
    with contextlib.ExitStack() as stack:

        def start(*hosts, capacity="32MiB", **options):
            processes = [spawn(host=host) for host in hosts]
            units = [process(tw.Store, capacity) for process in processes]
            authority = Authority(*units, **{"tick": TICK} | options)
            return stack.enter_context(authority.store), authority, processes

        yield start


def fill(store, mark=0):
    """Puts of one key and of many, small and large, of which some are partly overwritten."""
    store.put({key: filled(255, 9) for key in KEYS})
    store.put({key: filled(n + mark, 100) for n, key in enumerate(KEYS[:40])})
    for n, key in enumerate(KEYS[40:], 40):
        store.put({key: filled(n + mark, 100_000)})


def check(store, mark=0):
    assert store.keys() == sorted(KEYS) and all(store.contains(KEYS))
    for n, value in enumerate(store.get(KEYS)):
        assert np.array_equal(value, filled(n + mark, 100 if n < 40 else 100_000))


def settle(store, units, copies=2):
    """Waits until there are so many members, and each key has just so many copies."""

    def is_settled():
        stats = store.stats()
        counts = sum(unit.values for unit in stats), sum(unit.missing for unit in stats)
        return len(stats) == units and counts == (copies * len(KEYS), 0)

    eventually(is_settled)


def test_a_put_goes_to_the_nearest_unit_with_room_and_a_get_to_those_that_have_it(start, hosts):
    store, _, (_, _, writer) = start(2, None, None, capacity="2200KiB", copies=1, tick=None)
    expected = [[0, 0, 1], [0, 0, 2], [0, 1, 2], [0, 2, 2], [1, 2, 2], [2, 2, 2]]
    for mark, fill in enumerate(expected):
        writer(store.put, {str(mark): filled(mark, MIB)})
        assert used(store) == [count * MIB for count in fill]
    with pytest.raises(tw.CapacityError, match="must fit whole in 1 of its units"):
        writer(store.put, {"one more": filled(9, MIB)})
    batch = store.get(list("543210"), batch="dense")
    assert np.array_equal(batch, [filled(mark, MIB) for mark in range(5, -1, -1)])
    transfers = [(each.path, each.values) for each in tw.stats().transfers[-3:]]
    assert transfers == [("tcp", 2), ("shm", 2), ("shm", 2)]


def test_the_second_copy_goes_to_another_host_and_a_reader_takes_the_nearer(start, hosts):
    store, _, (writer, _, far) = start(None, None, 2, tick=None)
    writer(store.put, {"a": filled(1, MIB)})
    assert used(store) == [MIB, 0, MIB]
    assert far(lambda: (store.get("a").sum(), tw.stats().transfers[-1].path)) == (MIB, "local")


def test_a_key_written_on_another_unit_leaves_the_first(start):
    store, _, processes = start(None, None, copies=1, tick=None)
    for mark in range(4):
        processes[mark % 2](store.put, {"a": filled(mark, MIB + mark)})
        assert used(store)[mark % 2] == sum(used(store)) == MIB + mark
        assert store.get("a")[0] == mark and store.keys() == ["a"]
    store.delete("a")
    assert "a" not in store and used(store) == [0, 0]


def test_small_values_fill_every_unit_although_each_has_a_part_of_the_directory(start):
    store, _, (writer, *_) = start(None, None, None, capacity="1MiB", copies=1, tick=None)

    def fill_up():
        with pytest.raises(tw.CapacityError):
            for step in range(10_000):
                store.put(np.zeros((4, 5000), np.uint8), keys=[f"{step}/{n}" for n in range(4)])

    writer(fill_up)
    assert all(0.9 * MIB < each <= MIB * 17 / 16 for each in used(store))


def test_units_die_one_after_another_and_the_last_goes_on_with_one_copy(start, caplog):
    (store, _, processes), mapped = start(None, None, None, None), mapped_stores()
    processes[0](fill, store)
    for left in 3, 2, 1:
        processes.pop(0).kill()
        check(store)
        settle(store, left, min(left, 2))
    fill(store, 7)
    check(store, 7)
    assert store.stats()[0].copies == 1
    eventually(lambda: mapped_stores() <= mapped + 2)  # One to read, and one to write.
    eventually(lambda: "keeps only one copy of each value" in caplog.text)
    processes.pop().kill()
    for call in lambda: store.get(KEYS), store.keys, lambda: store.put({"a": 1}):
        with pytest.raises(tw.PeerLostError):
            call()


def test_copies_that_the_survivors_have_no_room_for_go_to_units_that_join(start, spawn):
    store, authority, processes = start(None, None, None, capacity="16MiB")
    for mark in range(18):
        processes[mark % 3](store.put, {str(mark): filled(mark, MIB)})
    processes[0].kill()
    eventually(lambda: used(store) == [16 * MIB] * 2)
    authority.add(*(spawn()(tw.Store, "16MiB") for _ in range(2)))
    eventually(lambda: sum(unit.values for unit in store.stats()) == 36)
    # The full units are homes of some of these.
    store.put(np.zeros(2000), keys=[f"tiny {n}" for n in range(2000)])
    processes[1].kill()
    assert np.array_equal(store.get(list(map(str, range(18)))), [filled(n, MIB) for n in range(18)])


def test_three_copies_outlive_two_deaths_at_once(start):
    store, _, processes = start(None, None, None, None, copies=3)
    processes[0](fill, store)
    settle(store, 4, 3)
    processes[0].kill()
    processes[1].kill()
    check(store)
    settle(store, 2)


def test_with_one_copy_a_lost_key_is_lost_and_never_absent(start):
    store, _, (victim, survivor, _) = start(None, None, None, copies=1)
    victim(store.put, dict.fromkeys(KEYS, 1))
    survivor(store.put, {"kept": 2})
    victim.kill()
    eventually(lambda: len(store.stats()) == 2)
    for call in store.get, store.contains:
        with pytest.raises(tw.PeerLostError, match=f"lost 'key 0'.* pid {victim.pid}") as caught:
            call(["kept", *KEYS])
        assert caught.value.keys == KEYS
    assert store.keys() == sorted(["kept", *KEYS]) and store.get("kept") == 2
    assert store.contains([f"never {n}" for n in range(60)]) == [False] * 60
    store.put({KEYS[0]: 3})
    store.delete(KEYS[1:])
    assert store.keys() == ["kept", KEYS[0]] and store.get(KEYS[0]) == 3


def test_more_deaths_at_once_than_there_are_copies_make_no_key_look_absent(start):
    store, _, processes = start(None, None, None)
    processes[2](fill, store)
    # Frozen, neither can hand its records on before the other dies.
    for end in "freeze", "kill":
        for process in processes[:2]:
            getattr(process, end)()
    eventually(lambda: len(store.stats()) == 1)
    outcomes = set()
    for key in KEYS:
        try:
            outcomes.add(store.contains(key))
        except tw.PeerLostError as error:
            outcomes.add("lost" in str(error) and "lost")
    assert outcomes == {True, "lost"}
    with pytest.raises(tw.PeerLostError, match="lost some keys"):
        store.keys()
    # Loading a checkpoint starts with this.
    store._native.clear(tw._runtime.process.node(), None, None)
    assert store.keys() == [] and not any(store.contains(KEYS))


def test_a_frozen_unit_is_routed_round_and_serves_nothing_old_when_it_is_back(start):
    store, _, (frozen, other) = start(None, None)
    frozen(fill, store)
    store.put({"deleted": "old"})
    frozen.freeze()
    fill(store, 1)
    store.delete("deleted")
    assert [pid_of(unit) for unit in store.stats()] == [other.pid]
    # Its first call is made with the old view, and would find the old records in its own unit.
    frozen.start(check, store, 1)
    frozen.thaw()
    frozen.result()
    settle(store, 2)
    other.kill()
    check(store, 1)


def test_a_unit_that_comes_back_still_has_what_only_it_had(start):
    store, _, (frozen, other) = start(None, None, copies=1)
    frozen(store.put, {"kept": filled(1, MIB), "deleted": filled(2, MIB)})
    frozen.freeze()
    store.delete("deleted")
    with pytest.raises(tw.DeadlineError, match=f"pid {frozen.pid}"):
        store.get("kept", timeout=0.2)
    assert "kept" in store
    frozen.thaw()
    eventually(lambda: used(store) == [MIB, 0])
    assert other(store.get, "kept").sum() == MIB


def test_copies_made_while_a_unit_was_away_go_when_it_is_back(start):
    store, _, (frozen, *_) = start(None, None, None)
    frozen(fill, store)
    frozen.freeze()
    settle(store, 2)
    frozen.thaw()
    settle(store, 3)
    check(store)


def test_a_call_needs_only_the_homes_and_holders_of_its_keys(start):
    # Nobody is expelled within this test.
    store, _, (writer, *_, frozen) = start(*[None] * 6, copies=1, tick=60)
    writer(store.put, dict.fromkeys(KEYS, 1))
    frozen.freeze()

    async def use(key):
        with contextlib.suppress(tw.DeadlineError):
            return await store.get_async(key, timeout=1)

    async def use_all():
        return await asyncio.gather(*map(use, KEYS[:16]))

    try:
        served = writer(lambda: asyncio.run(use_all()))
    finally:
        frozen.thaw()
    # A third of the keys have a home there.
    assert served.count(1) >= 8 and set(served) == {1, None}


def test_a_unit_that_joins_takes_its_part_and_the_second_copies(start, spawn):
    store, authority, (first,) = start(None)
    fill(store)
    authority.add(spawn()(tw.Store, "32MiB"))
    settle(store, 2)
    first.kill()
    check(store)


def test_calls_go_on_while_the_authority_is_frozen(spawn):
    owner, units = spawn(), [spawn()(tw.Store, "32MiB") for _ in range(2)]
    store = owner(joined, *units, tick=TICK)
    owner.freeze()
    fill(store)
    check(store)
    owner.thaw()
    store.close()
    with pytest.raises(tw.ReleasedError, match="closed"):
        spawn()(store.get, "a")


@contextlib.contextmanager
def cut(host, others):
    """`host` has no route to `others`."""

    def route(verb):
        for other in others:
            for net in 0, 1:
                command = ["ip", "route", verb, "unreachable", f"198.18.{net}.{other}/32"]
                subprocess.run([*on_host(host), *command], check=True)

    route("add")
    try:
        yield
    finally:
        route("del")


def test_a_unit_that_is_cut_off_with_its_client_gives_it_nothing_old(start, hosts):
    store, _, (near, far) = start(None, 2)
    far(store.put, {"overwritten": "old", "deleted": "old"})
    assert far(store.get, "overwritten") == "old"
    with cut(2, [1]):
        store.put({"overwritten": "new"})
        store.delete("deleted")
        for call in store.get, store.contains, store.delete:
            with pytest.raises((tw.DeadlineError, tw.UnreachableError)):
                far(call, "overwritten", timeout=0.2)
    eventually(lambda: [unit.values for unit in store.stats()] == [1, 1])
    near.kill()
    assert far(store.get, "overwritten") == "new" and store.keys() == ["overwritten"]


def test_a_client_that_cannot_reach_one_unit_uses_the_others(start, spawn, hosts):
    store, _, (_, _, far) = start(None, None, 2, tick=None)
    far(fill, store)
    client = spawn(host=3)
    with cut(3, [2]):
        client(check, store)
        client(fill, store, 1)
    check(store, 1)


def test_units_that_cannot_reach_each_other_do_not_stop_the_store(start, hosts):
    store, _, _ = start(None, 2, 3)
    with cut(2, [3]):
        fill(store)
        check(store)
    settle(store, 3)


def test_a_reader_is_not_starved_by_writers_of_its_keys(start):
    store, _, writers = start(None, None, None, tick=None)
    hot = KEYS[:8]

    def overwrite(first):
        for mark in range(first, 1 << 30, 3):
            store.put(np.full((len(hot), 10), mark), keys=hot)
            if "stop" in store:
                return

    store.put(np.zeros((3000, 10), int), keys=(keys := [*hot, *map(str, range(2992))]))
    for first, writer in enumerate(writers):
        writer.start(overwrite, first)
    try:
        for _ in range(20):
            rows = store.get(keys, batch="dense", timeout=30)
            assert (rows[: len(hot)] == rows[0, 0]).all()
    finally:
        store.put({"stop": True})
    for writer in writers:
        writer.result()


def test_a_snapshot_holds_writers_up_only_while_it_is_taken(start):
    store, _, _ = start(None, None, None, tick=None)
    fill(store)
    writer = threading.Thread(target=fill, args=(store, 1))

    def meanwhile():
        writer.start()
        writer.join(0.3)
        assert writer.is_alive()

    snapshot = store._native.snapshot(tw._runtime.process.node(), meanwhile, None, None)
    writer.join()
    store.delete(KEYS)
    assert snapshot.listing() == {"": sorted(KEYS)}
    (values,) = tw._store.table.get(snapshot, KEYS, [""], tw._store.reading.separately, None, None)
    assert [(value.min(), value.max()) for value in values] == [(n, n) for n in range(60)]
    snapshot.close()
    eventually(lambda: used(store) == [0, 0, 0])
