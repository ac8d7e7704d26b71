"""`get_async` and `wait_async` leave the event loop free, and can be cancelled."""

import asyncio
import collections
import os
import random
import signal
import threading

import numpy as np
import pytest

import tensorway as tw
from support.forked import NBYTES, forked_sources
from support.processes import eventually, kept
from support.samples import MIB, endless, is_noise, landing_for_endless, noise


def test_many_gets_finish_while_one_waits_for_a_frozen_source(peer, spawn):
    refs = peer(lambda: [tw.put(noise(seed, MIB), copy=seed < 50) for seed in range(100)])
    frozen = spawn()
    slow = frozen(lambda: tw.put(noise(100, MIB)))
    frozen.freeze()

    async def main():
        waiting = asyncio.create_task(tw.get_async([slow]))
        values = await asyncio.gather(*map(tw.get_async, refs))
        with pytest.raises(tw.DeadlineError):
            await tw.get_async(slow, timeout=0.1)
        assert not waiting.done()
        frozen.thaw()
        return values + await waiting

    values = asyncio.run(main())
    assert [is_noise(value, seed, MIB) for seed, value in enumerate(values)] == [True] * 101


def load():
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def test_thousands_of_calls_to_a_frozen_store_take_few_threads_and_delay_no_other(spawn):
    def make():
        store = tw.Store("1MiB")
        store.put({"key": np.arange(3)})
        return store

    async def main(stuck, healthy):
        calls = [stuck.get_async("key") for _ in range(1000)]
        calls += [stuck.put_async({f"key {n}": n}) for n in range(1000)]
        waiting = list(map(asyncio.ensure_future, calls))
        with pytest.raises(tw.DeadlineError, match=f"behind .* pid {pid} has not answered"):
            await asyncio.ensure_future(stuck.contains_async("key", timeout=0.3))
        got = await asyncio.gather(*(healthy.get_async("key", timeout=20) for _ in range(100)))
        assert all(value.tolist() == [0, 1, 2] for value in got) and max(load()) < 100
        os.kill(pid, signal.SIGCONT)
        await asyncio.gather(*waiting)
        return len(stuck.keys())

    frozen = spawn()
    stores, pid = (frozen(make), spawn()(make)), frozen.pid
    frozen.freeze()
    assert spawn()(lambda: asyncio.run(main(*stores))) == 1001


def test_thousands_of_gets_and_waits_beside_a_frozen_source_take_few_threads(spawn):
    async def main():
        subsets = [rng.sample(healthy, rng.randrange(1, 8)) for _ in range(600)]
        calls = [tw.get_async([*subset, stuck[0]]) for subset in subsets]
        calls += [tw.get_async(ref) for ref in stuck] + [ref.wait_async() for ref in stuck]
        calls += [versions.get_async() for _ in range(500)]
        waiting = list(map(asyncio.ensure_future, calls))
        for _ in range(3):
            with pytest.raises(tw.DeadlineError):
                await asyncio.ensure_future(tw.get_async(stuck[0], timeout=0.3))
            got = await asyncio.gather(*(tw.get_async(ref, timeout=20) for ref in healthy))
            assert all(is_noise(value, n, NBYTES) for n, value in enumerate(got))
        assert max(load()) < 400
        os.kill(pid, signal.SIGKILL)
        ended = await asyncio.gather(*waiting, return_exceptions=True)
        return collections.Counter(type(end).__name__ for end in ended)

    frozen, rng = spawn(), random.Random(0)
    stuck, versions = frozen(
        lambda: kept.setdefault("all", ([tw.put(n) for n in range(500)], tw.Versions()))
    )
    pid = frozen.pid
    frozen.freeze()
    with forked_sources(spawn(), 10) as sources:
        healthy = [ref for _, ref in sources]
        assert spawn()(lambda: asyncio.run(main())) == {"PeerLostError": 1600, "NoneType": 500}


@pytest.mark.parametrize("here", [True, False], ids=["own", "another's"])
def test_waits_for_one_source_share_a_descriptor_and_each_ends_with_its_own_value(spawn, here):
    def put():
        return [tw.put(n) for n in range(2000)]

    async def main():
        before = load()[1]
        waits = [asyncio.ensure_future(ref.wait_async(60)) for ref in [*refs, refs[0]]]
        for ref in refs[::2]:
            ref.release()
        await asyncio.gather(*waits[::2])
        assert not any(wait.done() for wait in waits[1::2]) and load()[1] <= before + 4
        waits.pop(1).cancel()
        for ref in refs[1::2]:
            await asyncio.sleep(0)
            ref.release()
        await asyncio.gather(*waits)
        await refs[0].wait_async(0)

    refs = put() if here else spawn()(put)
    tw.get(refs[0])
    asyncio.run(main())


def test_puts_that_wait_for_room_do_not_hold_up_the_deletes_that_make_it():
    async def main(store):
        value = np.zeros(600 << 10, np.uint8)
        await store.put_async({"0": value})
        puts = [store.put_async({str(n): value}, wait=True, timeout=30) for n in range(1, 40)]
        waiting = asyncio.gather(*puts)
        while not waiting.done():
            await store.delete_async(store.keys(), timeout=10)
        await waiting

    with tw.Store("1MiB") as store:
        asyncio.run(main(store))


def test_nothing_writes_out_once_a_get_has_been_cancelled(peer):
    ref, out = peer(lambda: tw.put(endless(), copy=False, readers=1)), landing_for_endless()
    later = peer(lambda: tw.put(noise(1, 16 * MIB), copy=False))

    async def main():
        getting = asyncio.create_task(tw.get_async(ref, out=out, done=True))
        await asyncio.to_thread(eventually, lambda: out[0])
        getting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await getting
        landed = np.count_nonzero(out[::65536])
        assert is_noise(await tw.get_async(later), 1, 16 * MIB)
        assert np.count_nonzero(out[::65536]) == landed and not out[-1]

    asyncio.run(main())
    assert peer(tw.stats).refs[0].readers_left == 1


def test_an_async_get_raises_what_a_get_would():
    with tw.put(np.ones(3)) as ref, pytest.raises(tw.MismatchError):
        asyncio.run(tw.get_async(ref, out=np.ones(4)))
    with pytest.raises(tw.ReleasedError):
        asyncio.run(tw.get_async(ref))


def test_wait_async_ends_with_a_release_or_the_sources_death(peer):
    ours, (released, orphaned) = tw.put(1), peer(lambda: (tw.put(2), tw.put(3)))

    async def wait_for(ref, end):
        waiting = asyncio.create_task(ref.wait_async())
        with pytest.raises(tw.DeadlineError):
            await ref.wait_async(timeout=0.1)
        assert not waiting.done()
        end()
        await asyncio.wait_for(waiting, 30)

    asyncio.run(wait_for(ours, lambda: peer(ours.release)))
    asyncio.run(wait_for(released, lambda: peer(released.release)))
    asyncio.run(wait_for(orphaned, peer.kill))
