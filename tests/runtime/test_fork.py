"""A forked child starts afresh, and neither harms its parent nor hides its death."""

import multiprocessing
import os
import signal
import threading
import time

import pytest

import tensorway as tw
from support.samples import MIB, is_noise, noise


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0, f"the child's exit code is {child.exitcode}"


def test_a_child_gets_and_puts_and_leaves_its_parents_memory_alone(spawn, peer):
    theirs = peer(lambda: tw.put(noise(1, 8 * MIB), copy=False))

    def parent():
        result, own = tw.get(theirs), tw.put(noise(2, 8 * MIB))

        def child():
            assert tw.stats().refs == [] and is_noise(result, 1, 8 * MIB)
            result[:] = 0
            assert is_noise(tw.get(theirs), 1, 8 * MIB) and is_noise(tw.get(own), 2, 8 * MIB)
            assert tw.stats().transfers[-1].path == "shm"
            assert is_noise(tw.get(tw.put(noise(3, 8 * MIB))), 3, 8 * MIB)

        in_a_child(child)
        assert is_noise(result, 1, 8 * MIB) and is_noise(tw.get(theirs), 1, 8 * MIB)
        return own

    assert is_noise(tw.get(spawn()(parent)), 2, 8 * MIB)


def test_a_fork_amid_transfers_harms_neither_side(spawn):
    refs = spawn()(lambda: [tw.put(noise(4, 2 * MIB), copy=copy) for copy in (True, False)])

    def transfer():
        with tw.put(noise(5, MIB)) as own:
            *theirs, ours = tw.get([*refs, own])
        assert all(is_noise(value, 4, 2 * MIB) for value in theirs) and is_noise(ours, 5, MIB)

    def parent():
        from concurrent.futures import ThreadPoolExecutor

        def keep_busy():
            while not finished.is_set():
                transfer()

        transfer()
        finished = threading.Event()
        with ThreadPoolExecutor() as threads:
            busy = [threads.submit(keep_busy) for _ in range(2)]
            try:
                for _ in range(50):
                    in_a_child(transfer)
            finally:
                finished.set()
        return [work.result() for work in busy]

    assert spawn()(parent) == [None, None]


def test_a_living_child_does_not_hide_its_parents_death(peer):
    def fork():
        if (child := os.fork()) == 0:
            time.sleep(300)
            os._exit(0)
        return child

    ref = peer(lambda: tw.put(noise(6, MIB)))
    assert is_noise(tw.get(ref), 6, MIB)
    child = peer(fork)
    try:
        peer.kill()
        with pytest.raises(tw.PeerLostError):
            tw.get(ref, timeout=30)
    finally:
        os.kill(child, signal.SIGKILL)
