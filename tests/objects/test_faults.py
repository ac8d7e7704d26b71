"""A process that is killed, frozen or interrupted costs its peers one named error at most."""

import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from support.forked import forked_sources
from support.processes import eventually, is_sleeping, is_stopped, kept
from support.samples import MIB, endless, is_noise, landing_for_endless, noise
from tensorway._runtime import process

copied_and_lent = pytest.mark.parametrize("copy", [True, False], ids=["copied", "lent"])


def put_noise(process, seed, nbytes=8 * MIB, **options):
    return process(lambda: tw.put(noise(seed, nbytes), **options))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def shared_files():
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:ten" in line
    ]


@copied_and_lent
def test_a_killed_source_is_lost_within_two_seconds(peer, spawn, copy):
    ref = put_noise(peer, 1, copy=copy, label="step 7")
    assert is_noise(tw.get(ref), 1, 8 * MIB)
    pid = peer.pid
    peer.kill()

    def time_to_fail():
        started = time.monotonic()
        with pytest.raises(tw.PeerLostError, match=f"'step 7' .* pid {pid}.*has exited"):
            tw.get(ref)
        return time.monotonic() - started

    assert time_to_fail() < 2 and spawn()(time_to_fail) < 2
    ref.release()
    ref.done()
    ref.wait()


def test_a_source_killed_midway_is_lost_and_the_error_says_that_out_was_touched(peer):
    ref, out = peer(lambda: tw.put(endless(), copy=False)), landing_for_endless()
    with ThreadPoolExecutor() as threads:
        getting = threads.submit(tw.get, ref, out=out)
        eventually(lambda: out[0])
        peer.kill()
        error = getting.exception(timeout=2)
    assert isinstance(error, tw.PeerLostError) and error.out_touched
    assert "partly written" in str(error)


@copied_and_lent
def test_a_frozen_source_is_a_deadline_and_harms_no_other_get(peer, spawn, copy):
    ref, healthy = put_noise(peer, 2, copy=copy), put_noise(spawn(), 3, copy=copy)
    out = np.zeros(8 * MIB, np.uint8)
    for _ in "not yet connected", "connected":
        peer.freeze()
        with ThreadPoolExecutor() as threads:
            patient = threads.submit(tw.get, ref)
            with pytest.raises(tw.DeadlineError, match=f"pid {peer.pid}.*timed out") as raised:
                tw.get(ref, out=out, timeout=0.2)
            assert not raised.value.out_touched and not out.any()
            assert is_noise(tw.get(healthy), 3, 8 * MIB)
            peer.thaw()
            assert is_noise(patient.result(), 2, 8 * MIB)


@pytest.mark.slow
def test_a_source_that_is_killed_after_a_long_freeze_is_lost(peer):
    ref = put_noise(peer, 13, MIB)
    peer.freeze()
    with ThreadPoolExecutor() as threads:
        getting, *others = [
            threads.submit(call, ref) for call in (tw.get, tw.Ref.release, tw.Ref.wait)
        ]
        # Longer than the limit on connecting to an address that does not answer.
        with pytest.raises(TimeoutError):
            getting.result(10.5)
        peer.kill()
        assert isinstance(getting.exception(), tw.PeerLostError)
        assert [other.exception() for other in others] == [None, None]


def test_many_frozen_sources_keep_no_other_in_the_same_call_waiting(spawn):
    def release_all(refs):
        process.node().release([ticket for ref in refs for ticket in ref._tickets], 60)

    maker, caller = spawn(), spawn(threads=1)
    with forked_sources(maker, 24) as sources:
        pids, refs = zip(*sources, strict=True)
        for pid in pids[:-2]:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: all(map(is_stopped, pids[:-2])))
        os.kill(pids[-2], signal.SIGKILL)
        with pytest.raises(tw.PeerLostError):
            caller(tw.get, refs[:-1], timeout=20)
        caller.start(release_all, refs)
        refs[-1].wait(timeout=20)
        for pid in pids[:-2]:
            os.kill(pid, signal.SIGKILL)
        caller.result()


def test_nothing_writes_out_once_a_get_has_timed_out(peer):
    ref, out = peer(lambda: tw.put(endless(), copy=False)), landing_for_endless()
    with ThreadPoolExecutor() as threads:
        getting = threads.submit(tw.get, ref, out=out, timeout=1)
        eventually(lambda: out[0])
        peer.freeze()
        error = getting.exception()
    assert isinstance(error, tw.DeadlineError) and error.out_touched
    landed = np.count_nonzero(out[::65536])
    peer.thaw()
    assert is_noise(tw.get(put_noise(peer, 4, copy=False)), 4, 8 * MIB)
    assert np.count_nonzero(out[::65536]) == landed


def test_one_dead_source_fails_a_batch_by_name_and_counts_no_reader(peer, spawn):
    dead, alive = put_noise(peer, 5, label="lost"), put_noise(spawn(), 6, readers=1)
    peer.kill()
    with pytest.raises(tw.PeerLostError, match="'lost'"):
        tw.get([alive, dead], done=True)
    assert is_noise(tw.get(alive, done=True), 6, 8 * MIB)


def _start_reading(ref):
    out = landing_for_endless()
    kept["getting"] = ThreadPoolExecutor().submit(tw.get, ref, out=out)
    eventually(lambda: out[0])


def test_a_readers_death_costs_the_source_nothing(peer, spawn):
    source = spawn()
    long, short = source(lambda: tw.put(endless(), copy=False)), put_noise(source, 7, copy=False)
    before = source(descriptors)
    peer(_start_reading, long)
    peer.kill()
    eventually(lambda: source(descriptors) <= before)
    assert is_noise(tw.get(short), 7, 8 * MIB)


def test_a_frozen_reader_holds_up_no_other_and_pins_no_released_memory(peer, spawn):
    def lend():
        array = endless()
        kept["lent"] = weakref.ref(array)
        return tw.put(array, copy=False)

    source = spawn(threads=1)
    long, short = source(lend), put_noise(source, 8, copy=False)
    peer(_start_reading, long)
    peer.freeze()
    assert is_noise(tw.get(short), 8, 8 * MIB)
    source(long.release)
    eventually(lambda: source(lambda: kept["lent"]() is None))
    peer.thaw()
    assert isinstance(peer(lambda: kept["getting"].exception()), tw.ReleasedError)


@pytest.mark.parametrize("call", [tw.get, tw.Ref.wait, tw.Ref.release], ids=lambda f: f.__name__)
def test_ctrl_c_ends_a_wait_and_the_process_lives_on(spawn, call):
    source, reader = spawn(), spawn()
    ref, other = put_noise(source, 9), put_noise(source, 10)
    source.freeze()
    before = reader(lambda: tw.stats() and descriptors())
    reader.start(call, ref)
    eventually(lambda: len(os.listdir(f"/proc/{reader.pid}/fd")) > before)
    os.kill(reader.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        reader.result()
    source.thaw()
    assert is_noise(reader(tw.get, other), 10, 8 * MIB)


def test_ctrl_c_ends_a_get_that_is_moving_bytes(peer):
    def read(ref):
        out = landing_for_endless()

        def interrupt():
            eventually(lambda: out[0])
            os.kill(os.getpid(), signal.SIGINT)

        ThreadPoolExecutor().submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            tw.get(ref, out=out)
        return out[-1]

    with tw.put(endless(), copy=False) as ref:
        assert peer(read, ref) == 0


@copied_and_lent
def test_a_source_serves_while_its_python_holds_the_gil(peer, copy):
    def hold_the_gil():
        import ctypes

        ctypes.PyDLL(None).sleep(1000)  # Unlike CDLL, PyDLL does not let go of it.

    ref = put_noise(peer, 11, copy=copy, readers=1)
    peer.start(hold_the_gil)
    eventually(lambda: is_sleeping(peer.pid))
    assert is_noise(tw.get(ref, done=True, timeout=30), 11, 8 * MIB)
    ref.wait(timeout=30)


def test_nothing_is_left_after_kill_9(spawn, tmp_path, monkeypatch):
    def traces():
        names = [line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()]
        return {*os.listdir("/dev/shm"), *tmp_path.iterdir(), *(n for n in names if "@ten" in n)}

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source, reader, before = spawn(), spawn(), traces()
    for copy in True, False:
        assert is_noise(reader(tw.get, put_noise(source, 12, copy=copy)), 12, 8 * MIB)
    # The source listens for readers, and each of the two for `tensorway status`.
    assert len(traces() - before) == 3 and len(reader(shared_files)) == 2
    assert not any(path.read_text() for path in Path(f"/proc/{source.pid}").glob("task/*/children"))
    source.kill()
    assert len(traces() - before) == 1
    eventually(lambda: not reader(shared_files))
    reader.kill()
    assert traces() <= before
