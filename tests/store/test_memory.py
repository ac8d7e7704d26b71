"""What a store's capacity bounds, what it gives back, and what it moves to disk."""

import os
import re
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from support.processes import Process, eventually
from support.samples import MIB
from support.stores import filled, is_intact, joined, last_path, sealed_noise, used


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def files_of(pid, mark):
    """The open files of a process whose paths have `mark`."""
    return [path for path in Path(f"/proc/{pid}/fd").iterdir() if mark in os.path.realpath(path)]


def bytes_in(pid, mark):
    (path,) = files_of(pid, mark)
    return path.stat().st_blocks * 512


@pytest.mark.parametrize(("count", "length"), [(1, 10), (2000, 10), (500, 500)])
def test_the_index_counts_against_the_capacity(spawn, count, length):
    def fill_up():
        store, rows = tw.Store("12MiB"), np.ones(count, np.float32)
        before = status("VmRSS")
        with pytest.raises(tw.CapacityError):
            for step in range(1 << 20):
                store.put(rows, keys=[f"{step}/{n}".ljust(length) for n in range(count)])
        return status("VmRSS") - before, used(store)[0]

    grown, counted = spawn()(fill_up)
    assert 11 * MIB < counted <= 12 * MIB and counted / 2 < grown < counted + 8 * MIB


@pytest.mark.slow
def test_the_memory_of_deleted_values_and_of_their_keys_goes_back(spawn, monkeypatch):
    # Whatever it is asked, glibc may keep up to 64 MiB at the end of each further heap.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setattr(Process, "preloaded", ())
    unit = spawn()
    store, heap = unit(tw.Store, "1GiB"), unit(status, "RssAnon")
    store.put(np.ones((1000, 200_000), np.uint8), keys=(large := list(map(str, range(1000)))))
    store.put(np.ones(400_000, np.uint8), keys=(small := [f"small {n}" for n in range(400_000)]))
    assert bytes_in(unit.pid, "tensorway-store") > 190 * MIB
    eventually(lambda: unit(status, "RssAnon") > heap + 40 * MIB)
    # One value in ten stays, so no huge page is wholly free.
    store.delete(small + [key for key in large if key[-1] != "0"])
    eventually(lambda: bytes_in(unit.pid, "tensorway-store") < 24 * MIB)
    eventually(lambda: unit(status, "RssAnon") < heap + 16 * MIB)
    store.put({"again": filled(2, 100 * MIB)})
    assert store.get("again").min() == 2 and store.get(large[::10], batch="dense").all()


@pytest.mark.parametrize("capacity", [None, "1TiB"])
def test_a_store_works_under_a_limit_on_addresses(spawn, capacity):
    def use():
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 1024 * MIB,) * 2)
        with tw.Store(capacity) as store:
            store.put({"a": filled(1, 8 * MIB)})
            return store.get("a").sum(), store.stats()[0].capacity

    total, capacity = spawn()(use)
    assert total == 8 * MIB and 64 * MIB < capacity <= 512 * MIB


def test_five_times_the_capacity_comes_back_from_disk_and_leaves_no_file(spawn, peer, tmp_path):
    unit, random, folder = spawn(), np.random.default_rng(0), tmp_path / "made for it"
    store, values = unit(tw.Store, "8MiB", spill=folder), {}
    for step in range(40):
        sizes = (2 ** random.uniform(0, 20, 12)).astype(int)
        batch = {f"{step}/{n}": sealed_noise(random, size) for n, size in enumerate(sizes)}
        store.put(batch)
        store.delete(gone := list(batch)[::5])
        values |= {key: value for key, value in batch.items() if key not in gone}
        while sum(map(len, values.values())) < step * MIB:
            store.put(batch := {str(len(values)): sealed_noise(random, MIB)})
            values |= batch
    (stats,) = store.stats()
    assert stats.used <= 8 * MIB and stats.spilled > 30 * MIB and not any(folder.iterdir())
    keys = [str(key) for key in random.permutation(list(values))]
    for process in peer, unit:
        assert all(map(np.array_equal, process(store.get, keys), map(values.get, keys)))
    assert np.array_equal(store.get("0/1"), values["0/1"])
    assert bytes_in(unit.pid, "tensorway-store") <= 40 * MIB
    store.delete(keys)
    eventually(lambda: bytes_in(unit.pid, str(folder)) < MIB)
    unit.kill()
    assert not any(folder.iterdir())


def test_the_coldest_values_go_first(tmp_path):
    with tw.Store("4MiB", spill=tmp_path) as store:
        for key, nbytes in {"old but read": MIB, "cold": MIB + 1, "newer": MIB + 2}.items():
            store.put({key: filled(1, nbytes)})
        store.get("old but read")
        store.put({"new": filled(2, MIB + 3)})
        assert store.stats()[0].spilled == MIB + 1
        with pytest.raises(tw.CapacityError, match="5 MiB wanted"):
            store.put({"larger than the memory": filled(3, 5 * MIB)})
        assert store.stats()[0].spilled == MIB + 1
    eventually(lambda: not files_of(os.getpid(), str(tmp_path)))


@pytest.fixture
def small_disk(tmp_path, hosts):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4500k", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_a_capacity_error_that_loses_nothing(small_disk):
    with tw.Store("4MiB", spill=small_disk) as store:
        with pytest.raises(tw.CapacityError, match=r"cannot spill to .*No space left") as caught:
            for mark in range(20):
                store.put({str(mark): filled(mark, MIB)})
        assert store.keys() == list("01234567") and caught.value.wanted == MIB
        assert np.array_equal(store.get(store.keys()), [filled(mark, MIB) for mark in range(8)])
        store.delete("0")
        store.put({"8": filled(8, MIB)})
        assert np.array_equal(store.get(store.keys()), [filled(mark, MIB) for mark in range(1, 9)])


def damage(pid, folder, value=0):
    """Changes a byte of one of the values of about 1 MiB that have been spilled."""
    with files_of(pid, str(folder))[0].open("r+b") as file:
        file.seek(at := value * MIB + MIB // 2)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def test_a_changed_byte_on_disk_is_found_and_another_copy_replaces_it(spawn, tmp_path):
    processes, random = (spawn(), spawn()), np.random.default_rng(0)
    with joined(*(process(tw.Store, "2MiB", spill=tmp_path) for process in processes)) as store:
        for key in "abcd":
            store.put({key: sealed_noise(random, MIB)})
        for process in processes:
            damage(process.pid, tmp_path)
        with pytest.raises(tw.PeerLostError, match=r"lost 'a'.*checksum") as caught:
            store.get(list("abcd"))
        assert caught.value.keys == ["a"] and all(map(is_intact, store.get(list("bcd"))))

        damage(processes[0].pid, tmp_path, 1)
        assert is_intact(processes[0](store.get, "b"))
        # It has a sound copy again once it reads its own.
        eventually(
            lambda: processes[0](lambda: is_intact(store.get("b")) and last_path() == "local")
        )
        processes[1].kill()
        assert is_intact(store.get("b"))


def test_many_readers_of_values_on_two_disks_do_not_wait_for_each_other(spawn, tmp_path):
    processes = spawn(), spawn()
    units = [process(tw.Store, "8MiB", spill=tmp_path) for process in processes]
    with joined(*units, copies=1) as store:
        for mark in range(4):
            processes[mark % 2](store.put, {str(mark): filled(mark, 8 * MIB)})
        with ThreadPoolExecutor(16) as threads:
            gets = [threads.submit(store.get, ["0", "1"], timeout=20) for _ in range(32)]
            assert all(
                np.array_equal(get.result(), [filled(0, 8 * MIB), filled(1, 8 * MIB)])
                for get in gets
            )


def test_spilled_values_are_copied_after_a_loss(spawn, tmp_path):
    processes, random = [spawn() for _ in range(3)], np.random.default_rng(0)
    with joined(*(process(tw.Store, "2MiB", spill=tmp_path) for process in processes)) as store:
        for key in "abcdefgh":
            store.put({key: sealed_noise(random, MIB), f"{key} gone": filled(0, 100)})
            store.delete(f"{key} gone")
        processes[0].kill()
        eventually(lambda: [unit.values for unit in store.stats()] == [8, 8])
        processes[1].kill()
        assert all(map(is_intact, store.get(list("abcdefgh"))))


def test_a_folder_may_be_given_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for given, name in ("~/home", "home"), (" relative/ ", "relative"), (Path("a/b"), "a/b"):
        with tw.Store("1MiB", spill=given):
            assert files_of(os.getpid(), str(tmp_path / name))
    (tmp_path / "file").touch()
    for wrong, message in ("file", "cannot spill to .*file"), (True, "spill is True"):
        with pytest.raises(tw.ConfigError, match=message):
            tw.Store("1MiB", spill=wrong)
