"""`get_async` and `wait_async` leave the event loop free, and can be cancelled."""

import asyncio

import numpy as np
import pytest
from processes import eventually
from samples import MIB, endless, is_noise, landing_for_endless, noise

import tensorway as tw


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
