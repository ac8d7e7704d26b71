"""Readers that pass a value on to each other, on test hosts whose links are slow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorway as tw
from support.processes import eventually, kept
from support.samples import MIB, is_noise, noise
from support.transfers import run, sent, since

SIZE = 48 * MIB


def limit(rate):
    run(1, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms")


@pytest.fixture
def slow(hosts):
    """The source's link would take 20 s for the value, so all readers overlap until `speed_up`."""
    limit("20mbit")
    yield
    run(1, "tc qdisc del dev eth0 root")


def speed_up():
    """Not so fast that a follower falls further behind than the reader before it will wait."""
    limit("200mbit")


def read(ref, out, **options):
    tw.get(ref, out=out, relay=True, **options)
    right = is_noise(out, 1, SIZE)
    out[:] = 0  # It is the reader's own again, whoever was following.
    return right, [
        transfer for transfer in tw.stats().transfers if transfer.nbytes or transfer.error
    ]


def begin(function, *args, out, **options):
    kept["read"] = ThreadPoolExecutor().submit(function, *args, out=out, **options)
    eventually(out.any)


def load():
    """Has a process import this module."""


def load_all(readers):
    for reader in readers:
        reader.start(load)
    for reader in readers:
        reader.result()


def start_in_turn(readers, ref, **options):
    """Each reader follows the one before, and has some bytes when the next begins."""
    load_all(readers)
    for reader in readers:
        reader(lambda: begin(read, ref, out=np.zeros(SIZE, np.uint8), **options))


def result():
    return kept["read"].result()


@pytest.mark.slow
@pytest.mark.parametrize("copy", [True, False])
def test_the_source_sends_once_and_each_host_receives_once(spawn, slow, copy):
    readers = [spawn(host=host) for host in (2, 3, 2, 3)]
    ref = tw.put(noise(1, SIZE), copy=copy, readers=4)
    before = [sent(host) for host in (1, 2, 3)]
    start_in_turn(readers, ref, done=True)
    speed_up()
    assert [reader(result)[0] for reader in readers] == [True] * 4
    ref.wait(0)
    total = [sum(since(host, was).values()) / SIZE for host, was in enumerate(before, 1)]
    assert 1 <= total[0] < 1.2 and 1 <= sum(total[1:]) < 1.2, total
    assert [reader(lambda: tw.stats().refs) for reader in readers] == [[]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_reader_that_dies_or_stalls_is_routed_round(spawn, slow, fault):
    first, middle, last = readers = [spawn(host=host) for host in (2, 3, 3)]
    with tw.put(noise(1, SIZE)) as ref:
        start_in_turn(readers, ref)
        getattr(middle, fault)()
        speed_up()
        assert first(result)[0]
        right, transfers = last(result)
        assert right and sum(transfer.nbytes for transfer in transfers) == SIZE
        assert f"pid {middle.pid}" in transfers[0].error
        if fault == "freeze":
            middle.thaw()
            assert middle(result)[0]


@pytest.mark.slow
def test_only_the_first_follower_of_a_stalled_reader_goes_back_to_the_source(spawn, slow):
    """The first reader still answers, but the source's packets no longer reach it."""
    first, second, third = readers = [spawn(host=host) for host in (2, 3, 4)]
    with tw.put(noise(1, SIZE)) as ref:
        start_in_turn(readers, ref)
        run(1, "ip route add blackhole 198.18.0.2")
        try:
            speed_up()
            (right, transfers), (also_right, [only]) = second(result), third(result)
        finally:
            run(1, "ip route del blackhole 198.18.0.2")
    assert right and f"pid {first.pid}" in transfers[0].error
    assert also_right and f"pid {second.pid}" in only.peer and only.nbytes == SIZE


def test_a_release_in_mid_relay_reaches_every_reader(spawn, slow):
    readers, ref = [spawn(host=2), spawn(host=3)], tw.put(noise(1, SIZE))
    start_in_turn(readers, ref)
    ref.release()
    for reader in readers:
        with pytest.raises(tw.ReleasedError):
            reader(result)
        assert reader(lambda: tw.stats().refs) == []


def test_readers_of_the_same_shards_relay_them_whatever_their_own_layout(spawn, slow):
    def whole():
        return np.random.default_rng(0).random((4096, 4096), np.float32)

    def get(out):
        tw.get(merged, out=tw.Shard(out, (0, 96), (4096, 4096)), dtype="float16", relay=True)
        return out

    def start(order):
        begin(get, out=np.zeros((4096, 3000), np.float16, order))

    halves = [tw.Shard(whole()[at : at + 2048], (at, 0), (4096, 4096)) for at in (0, 2048)]
    readers = {order: spawn(host=host) for order, host in zip("CF", (2, 3), strict=True)}
    with tw.merge([tw.put(halves[0]), spawn()(tw.put, halves[1], copy=False)]) as merged:
        load_all(readers.values())
        before = sent(1)
        for order, reader in readers.items():
            reader(start, order)
        speed_up()
        for reader in readers.values():
            assert np.array_equal(reader(result), whole()[:, 96:3096].astype(np.float16))
    assert sum(since(1, before).values()) < 1.3 * 4096 * 3000 * 2
