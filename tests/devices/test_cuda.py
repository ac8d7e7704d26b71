"""The paths through the CUDA driver, against its stand-in."""

import ctypes
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorway as tw
from support import devices
from support.devices import assert_same, sample, to_device
from support.processes import Process, eventually, kept

COUNT = 2**20 + 1


@pytest.fixture
def kind():
    return "cuda double"


@pytest.fixture
def switch():
    """Sets one of the stand-in's switches in a process, until the test ends."""
    undo = []

    def switch(process, name, value=1):
        process(lambda: devices.driver().__setitem__(name, value))
        undo.append((process, name))

    yield switch
    for process, name in undo:
        process(lambda name=name: devices.driver().__setitem__(name, 0))


@pytest.fixture
def fresh(spawn, doubles):
    def fresh(**settings):
        (process := spawn(**settings))(devices.install, doubles / "libcuda.so.1")
        return process

    return fresh


def read(process, *names):
    return process(lambda: np.array([devices.driver()[name] for name in names]))


def test_ipc_copies_within_the_gpu_and_opens_a_value_once(source, reader):
    refs = [source(devices.put, COUNT, seed) for seed in range(2)]
    reader(devices.check, refs[0], COUNT)
    staged, before = read(source, "to_host"), read(reader, "to_device", "within", "opened")
    for _ in range(3):
        assert reader(devices.check, refs[1], COUNT, 1) == ("ipc", None)
    assert read(source, "to_host") == staged
    assert (read(reader, "to_device", "within", "opened") - before).tolist() == [0, 12 * COUNT, 1]
    for ref in refs:
        ref.release()
    eventually(lambda: read(reader, "open_now") == 0)


def test_handles_are_kept_for_only_so_many_values(source, reader):
    refs = [source(devices.put, 2**18) for _ in range(20)]
    for ref in refs:
        assert reader(devices.check, ref, 2**18) == ("ipc", None)
    eventually(lambda: read(reader, "open_now") == 16)
    for ref in refs:
        ref.release()
    eventually(lambda: read(reader, "open_now") == 0)


def test_memory_that_a_frozen_reader_has_open_is_not_freed(source, reader):
    ref = source(devices.put, COUNT)
    reader(devices.check, ref, COUNT)
    held = source(devices.used)
    reader.freeze()
    try:
        ref.release()
        other = source(devices.put, 0)
        devices.check(other, 0, device="cpu")
        assert source(devices.used) >= held
    finally:
        reader.thaw()
    eventually(lambda: source(devices.used) <= held - 4 * COUNT)
    other.release()


def test_a_dead_sources_handles_are_closed(fresh, reader):
    source = fresh()
    ref = source(devices.put, COUNT)
    assert reader(devices.check, ref, COUNT) == ("ipc", None)
    source.kill()
    eventually(lambda: read(reader, "open_now") == 0)
    with pytest.raises(tw.PeerLostError):
        reader(devices.check, ref, COUNT)


def test_expandable_segments_are_staged_beside_what_can_be_shared(source, reader, switch):
    source(lambda: kept.update(plain=to_device(sample(COUNT, 1))))
    switch(source, "expandable")
    ref = source(lambda: tw.put([to_device(sample(COUNT)), kept.pop("plain")], copy=False))
    staged = read(source, "to_host")
    reader(lambda: [assert_same(got, sample(COUNT, seed)) for seed, got in enumerate(tw.get(ref))])
    assert read(source, "to_host") - staged == 4 * COUNT
    assert "staged through the host" in (why := reader(devices.latest)[1]) and "expandable" in why
    ref.release()


def test_gpus_are_told_apart_by_uuid_and_a_path_must_prove_itself(source, fresh, switch):
    # Both processes use their first GPU, but those are not the same one.
    ref, reader = source(devices.put, COUNT), fresh()
    switch(reader, "first_gpu")
    for fault, why in [("no_peers", "no peer access"), ("garbled_ipc", "wrong bytes")]:
        switch(reader, fault)
        path, fallback = reader(devices.check, ref, COUNT)
        assert path == "shm" and why in fallback
        switch(reader, fault, 0)
    assert reader(devices.check, ref, COUNT) == ("ipc", None)
    assert read(reader, "breaches") == 0
    ref.release()


def test_a_refused_pitch_is_copied_row_by_row(source, reader, switch):
    ref = source(lambda: tw.put(to_device(sample(2**20).reshape(1024, 1024))))
    switch(reader, "fussy_pitch")
    reader(lambda: assert_same(tw.get(ref[:, 7:]), sample(2**20).reshape(1024, 1024)[:, 7:]))
    assert reader(devices.latest) == ("ipc", None)
    ref.release()


def test_a_source_serves_while_python_holds_the_gil_and_captures_a_graph(source, tmp_path):
    ref, pipe = source(devices.put, COUNT), tmp_path / "pipe"
    source(devices.used)

    def hold_the_gil():
        libc = ctypes.PyDLL(None)
        devices.driver()["capturing"] = 1
        pipe.touch()
        while libc.access(bytes(pipe), 0) == 0:
            libc.system(f"while [ -e {pipe} ]; do sleep 0.01; done".encode())
        devices.driver()["capturing"] = 0

    source.start(hold_the_gil)
    eventually(pipe.exists)
    try:
        devices.check(ref, COUNT, device="cpu", timeout=20)
    finally:
        pipe.unlink()
        source.result()
    ref.release()


def test_a_failed_copy_is_named_on_either_side(source, reader, switch):
    ref = source(devices.put, 5)
    for process in (source, reader):
        switch(process, "broken")
        with pytest.raises(tw.Error, match=r"toy:0 failed: cuMemcpy\w+ .*ILLEGAL_ADDRESS"):
            reader(devices.check, ref, 5)
        switch(process, "broken", 0)
    reader(devices.check, ref, 5)
    ref.release()


def test_memory_that_is_freed_just_before_its_copy_does_not_crash_the_source(source, switch):
    ref = source(devices.put, 5, copy=False)
    switch(source, "vanishing")
    with pytest.raises(tw.Error, match="INVALID_VALUE"):
        devices.check(ref, 5, device="cpu")
    switch(source, "vanishing", 0)
    devices.check(ref, 5, device="cpu")
    ref.release()


def test_values_in_one_allocation_outlive_each_other(source, reader):
    def put_halves():
        both = to_device(torch.cat([sample(COUNT, seed) for seed in range(2)]))
        return [tw.put(half, copy=False) for half in both.chunk(2)]

    eventually(lambda: read(reader, "open_now") == 0)
    first, second = source(put_halves)
    assert (
        reader(devices.check, first, COUNT)
        == reader(devices.check, second, COUNT, 1)
        == ("ipc", None)
    )
    assert read(reader, "open_now") == 1
    first.release()
    assert reader(devices.check, second, COUNT, 1) == ("ipc", None)
    second.release()
    eventually(lambda: read(reader, "open_now") == 0)


@pytest.mark.parametrize("setting", ["staged", "torch"])
def test_the_setting_turns_the_drivers_paths_off(source, fresh, setting):
    ref, reader = source(devices.put, COUNT), fresh(cuda=setting)
    assert reader(devices.check, ref, COUNT) == ("shm", None)
    names = reader(lambda: [thread.name for thread in threading.enumerate()])
    assert ("tensorway-toy:0" in names) == (setting == "torch")
    ref.release()


def test_a_process_on_the_cpu_never_loads_the_driver(source, spawn, doubles, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(doubles))
    # Importing torch would load the driver.
    monkeypatch.setattr(Process, "preloaded", ())
    reader = spawn()
    with source(lambda: tw.put({"on": to_device(torch.ones(3)), "off": np.ones(3)})) as ref:
        assert reader(tw.get, ref["off"]).tolist() == [1, 1, 1]
    assert "libcuda" not in Path(f"/proc/{reader.pid}/maps").read_text()
