"""A group's collectives and messages over RDMA."""

import itertools
import time

import numpy as np
import pytest

import tensorway as tw
from support.processes import eventually, kept
from support.transfers import MIB, record_warnings, warnings
from system.softroce.vm import PACKET, packets

_ports = itertools.count(29500)


def everywhere(ranks, function, *arguments):
    for process in ranks:
        process.start(function, *arguments)
    return [process.result() for process in ranks]


def form(ranks):
    def join(rank, size, port):
        kept["group"] = tw.Group(rank, size, f"127.0.0.1:{port}", timeout=60)

    port = next(_ports)
    for rank, process in enumerate(ranks):
        process.start(join, rank, len(ranks), port)
    for process in ranks:
        process.result()
    return ranks


def allreduce(count):
    """Checks the sum, and returns the paths of this rank's channels."""
    group, numbers = kept["group"], np.arange(count)
    tensor = numbers * (group.rank + 1)
    group.allreduce(tensor)
    assert np.array_equal(tensor, numbers * sum(range(group.world_size + 1)))
    return {(one.path, *one.nics, one.fallback) for one in tw.stats().transfers}


def test_every_collective_is_right_and_crosses_the_devices(fork):
    def the_rest(count):
        group = kept["group"]
        rank, size = group.rank, group.world_size
        part = lambda a, b=0: np.arange(count, dtype=np.int32) * (a + 1) + b  # noqa: E731
        tensor, out = part(rank), [np.empty(count, np.int32) for _ in range(size)]
        group.broadcast(tensor[::2], root=1)
        assert np.array_equal(tensor[::2], part(1)[::2])
        group.allgather(out, part(rank))
        np.testing.assert_equal(out, [part(other) for other in range(size)])
        group.alltoall(out, [part(rank, other) for other in range(size)])
        np.testing.assert_equal(out, [part(other, rank) for other in range(size)])
        group.reducescatter(tensor, [part(rank, other) for other in range(size)], "max")
        assert np.array_equal(tensor, part(size - 1, rank))
        sending = group.isend(part(rank), (rank + 1) % size, tag=7)
        group.recv(tensor, (rank - 1) % size, tag=7)
        sending.wait()
        assert np.array_equal(tensor, part((rank - 1) % size))
        group.barrier()

    devices, before = ["rxe0", "rxe1", "rxe1"], packets("rxe0")
    ranks = form([fork([device]) for device in devices])
    for count in (1, 1000, MIB + 3):
        paths = everywhere(ranks, allreduce, count)
    assert paths == [{("rdma", f"{device}:1", None)} for device in devices]
    assert packets("rxe0") - before > 8 * MIB // PACKET
    for count in (3, 100_001):
        everywhere(ranks, the_rest, count)


def test_a_sender_may_exit_at_once_and_a_receiver_may_be_late(fork, links):
    def send():
        for number in range(3):
            kept["group"].send(np.full(50_000, number), 0)

    def receive():
        out = np.empty((3, 50_000), np.int64)
        for row in out:
            kept["group"].recv(row, 1)
        return np.array_equal(out, np.arange(3).repeat(50_000).reshape(3, -1))

    links.shape("rate 20mbit")
    receiver, sender = form([fork(["rxe0"]), fork(["rxe1"])])
    sender.start(send)
    time.sleep(0.3)
    receiver.start(receive)
    sender.result()
    sender(lambda: kept["group"].close())
    sender.kill()
    assert receiver.result()


def test_a_rank_that_dies_or_a_link_that_does_fails_the_call_by_name(fork, links):
    def start_slowly():
        ranks = form([fork(["rxe0"]), fork(["rxe1"])])
        everywhere(ranks, allreduce, 1)
        goal = packets("rxe0") + 50
        for process in ranks:
            process.start(allreduce, MIB)
        eventually(lambda: packets("rxe0") > goal)
        return ranks

    links.shape("rate 8mbit")
    survivor, victim = start_slowly()
    victim.kill()
    with pytest.raises(tw.PeerLostError, match="rank 1"):
        survivor.result()

    ranks = start_slowly()
    links.cut(0)
    for process in ranks:
        with pytest.raises(tw.UnreachableError, match=r"the RDMA link on rxe\d:1 failed"):
            process.result()


def test_with_no_link_a_group_takes_tcp_with_a_warning_unless_that_is_ruled_out(fork, links):
    links.cut(0)
    ranks = form([fork([device], transports="rdma,tcp") for device in ("rxe0", "rxe1")])
    ranks[0](record_warnings)
    [(path, *_, fallback)], _ = everywhere(ranks, allreduce, 1000)
    [warning] = eventually(lambda: ranks[0](warnings))
    assert path == "tcp" and "RDMA cannot be used: no RDMA port is up" in fallback
    assert fallback in warning

    ranks = form([fork(["rxe0"], transports="rdma,tcp"), fork(["rxe1"])])
    for process in ranks:
        process.start(allreduce, 1000)
    for process in ranks:
        with pytest.raises(tw.UnreachableError, match=r"no RDMA port is up.*TENSORWAY_TRANSPORTS"):
            process.result()
