"""A value lives for as long as someone can name it, and no longer."""

import asyncio
import copy
import gc
import multiprocessing
import os
import pickle
import signal
import threading

import pytest

import tensorway as tw
from support.processes import eventually, kept
from support.samples import MIB, is_noise, noise


def live(label="counted"):
    return sum((ref.label or "").startswith(label) for ref in tw.stats().refs)


def counted(seed=0, size=1000, **options):
    return tw.put({"w": noise(seed, size)}, label="counted", **options)


def reads(ref, seed=0, size=1000):
    return is_noise(tw.get(ref)["w"], seed, size)


def footprint():
    """Resident MiB, and open descriptors."""
    gc.collect()
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / MIB, len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"readers": 2}, {"ttl": 600}])
def test_dropping_the_last_ref_frees_a_value(options):
    ref = counted(**options)
    assert reads(ref) and live() == 1
    del ref
    assert live() == 0


@pytest.mark.parametrize(
    "derive",
    [
        lambda ref: ref["w"][:],
        copy.copy,
        lambda ref: copy.deepcopy([ref])[0],
        lambda r: tw.merge([r]),
    ],
    ids=["part", "copy", "deep copy", "merged"],
)
def test_whatever_is_made_of_a_ref_holds_its_value(derive):
    derived = derive(counted())
    got = tw.get(derived)
    assert is_noise(got["w"] if isinstance(got, dict) else got, 0, 1000)
    del derived
    assert live() == 0


@pytest.mark.parametrize("derive", [lambda r: r, lambda r: r["w"], lambda r: tw.merge([r])])
@pytest.mark.parametrize(
    ("write", "read"),
    [(pickle.dumps, pickle.loads), (tw.Ref.to_token, tw.Ref.from_token), (tw.put, tw.get)],
    ids=["pickle", "token", "within a value"],
)
def test_a_ref_that_has_left_uncounted_lives_until_its_release(derive, write, read):
    left = write(derive(counted()))
    gc.collect()
    with read(left) as ref:
        assert len(tw.get(ref)) in (1, 1000)
    assert live() == 0


def test_a_forked_child_can_read_what_its_parent_has_dropped(spawn):
    def parent():
        context = multiprocessing.get_context("fork")
        dropped, tokens = context.Event(), context.SimpleQueue()

        def child(read, passed_on):
            dropped.wait()
            tokens.put(reads(read, 1) and passed_on.to_token())

        process = context.Process(target=child, args=(counted(1), counted(2)))
        process.start()
        gc.collect()
        dropped.set()
        token = tokens.get()
        process.join()
        eventually(lambda: live() == 1)
        return reads(tw.Ref.from_token(token), 2)

    assert spawn()(parent)


def test_an_interrupted_put_holds_nothing(spawn):
    def interrupt_puts():
        def interrupt(*_):
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        value, tracebacks = noise(0, 4 * MIB), []
        # Python's own imports and thread starts do not survive an interrupt at every point.
        for copies in True, False:
            tw.put(value, copy=copies).release()
        for step in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + step))
                for _ in range(100_000):
                    tw.put(value, copy=step % 2 == 0, label="counted").release()
                return "the interrupt was lost"
            except KeyboardInterrupt as error:
                # An interactive session keeps the last one, and with it every frame's variables.
                if error.__traceback__.tb_next.tb_frame.f_code.co_name == "put":
                    tracebacks.append(error)
        eventually(lambda: tw.stats().pool.used == 0)
        return len(tracebacks), live(), value.flags.writeable

    interrupted, *rest = spawn()(interrupt_puts)
    assert interrupted > 50 and rest == [0, True]


class Fragile:
    def __reduce__(self):
        return _unpickle_fragile, ()


def _unpickle_fragile():
    kept.get("on unpickling", lambda: None)()
    return "whole"


def test_done_counts_only_once_the_reader_has_the_value(peer):
    def fail_then_succeed(ref):
        kept["on unpickling"] = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            tw.get(ref, done=True)

        async def cancel_in_unpickling():
            loop, cancelled = asyncio.get_running_loop(), threading.Event()

            def cancel():
                loop.call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
                cancelled.wait()

            kept["on unpickling"] = cancel
            task = asyncio.ensure_future(tw.get_async(ref, done=True))
            with pytest.raises(asyncio.CancelledError):
                await task

        asyncio.run(cancel_in_unpickling())
        del kept["on unpickling"]
        return asyncio.run(tw.get_async(ref, done=True))[0]

    ref = tw.put([Fragile(), noise(0, MIB)], readers=1)
    assert peer(fail_then_succeed, ref) == "whole"
    ref.wait(0)


def test_a_reader_keeps_its_value_if_the_source_freezes_before_it_is_counted(spawn):
    source = spawn()
    ref = source(lambda: tw.put(Fragile(), readers=1))
    kept["on unpickling"] = source.freeze
    try:
        assert tw.get(ref, done=True) == "whole"
    finally:
        del kept["on unpickling"]
    source.thaw()
    ref.wait(30)


def test_a_dropped_versions_or_stream_frees_all_that_it_holds():
    versions = tw.Versions(keep=2, label="counted")
    for step in range(3):
        versions.publish(noise(step, 1000))
    assert is_noise(versions.get()[1], 2, 1000)
    stream = tw.Stream(label="counted")
    del versions, stream
    eventually(lambda: live() == 0)


def churn(count, use):
    """The growth in MiB and descriptors over `count` refs, after a tenth as many."""
    value = noise(0, 4096)
    for rounds in count // 10, count:
        before = footprint()
        for _ in range(rounds // 100):
            use([tw.put(value, label="counted") for _ in range(100)])
        eventually(lambda: live() == 0)
    return [after - then for then, after in zip(before, footprint(), strict=True)]


@pytest.mark.slow
def test_100_000_dropped_refs_leave_nothing(spawn):
    memory, descriptors = spawn()(churn, 100_000, tw.get)
    assert memory < 2 and descriptors == 0
