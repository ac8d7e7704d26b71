"""Ranks meet at a rendezvous, or all hear why they cannot."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import tensorway as tw
from support.processes import eventually, kept
from support.ranks import Ranks, all_are, count_ranks, free_address, outcome

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Folder:
    """A key-value store of the plainest kind."""

    def __init__(self, path):
        self.path = path

    def set(self, key, value):
        (self.path / key.replace("/", ".")).write_bytes(value)

    def get(self, key):
        return (self.path / key.replace("/", ".")).read_text()


def join(rank, size, rendezvous, **options):
    kept["group"] = tw.Group(rank, size, rendezvous, **options)
    return count_ranks(kept["group"])


def meet(processes, arguments, **options):
    for process, each in zip(processes, arguments, strict=True):
        process.start(join, *each, **options)
    return [outcome(process) for process in processes]


@pytest.mark.parametrize("place", [Folder, lambda _: free_address()], ids=["store", "address"])
def test_one_rendezvous_serves_group_after_group_whatever_became_of_the_last(
    nearby, tmp_path, place
):
    a, b, c, d = nearby
    both = [(0, 2, (rendezvous := place(tmp_path))), (1, 2, rendezvous)]
    assert meet([a, b], both) == meet([b, a], both) == [2, 2]
    b.kill()
    assert meet([a, c], both[::-1]) == [2, 2]
    c.freeze()
    a.start(join, *both[1])
    assert [d(join, *both[0]), a.result()] == [2, 2]


@pytest.mark.parametrize("place", [Folder, lambda _: free_address()], ids=["store", "address"])
def test_two_groups_that_form_under_one_name_fail_rather_than_cross(nearby, tmp_path, place):
    rendezvous = place(tmp_path)
    for process in nearby:
        process(tw.stats)
    errors = meet(nearby[:2], [(0, 2, rendezvous)] * 2, timeout=10)
    assert all_are(errors, tw.MismatchError, "rank 0", "need different names")

    def two_were_waiting():
        for process in nearby[1:3]:
            process.start(join, 1, 2, rendezvous, timeout=3)
        time.sleep(0.5)  # Nothing shows that a rank is waiting for an invitation.
        errors = [*meet(nearby[:1], [(0, 2, rendezvous)], timeout=3), *map(outcome, nearby[1:3])]
        return all("both claim to be rank 1" in str(error) for error in errors)

    # On a busy machine, one of them can miss the invitation altogether.
    eventually(two_were_waiting)


def test_forming_names_who_is_missing_or_at_odds(nearby):
    processes = nearby[:3]
    for process in processes:
        process(tw.stats)
    at = free_address()
    errors = meet(processes[:2], [(0, 4, at), (2, 4, at)], timeout=3)
    assert all_are(errors, tw.DeadlineError, "not joined: rank 1, rank 3")
    assert [error.ranks for error in errors] == [(1, 3)] * 2
    assert all_are(meet(processes[:1], [(1, 2, at)], timeout=0.2), tw.DeadlineError, "rank 0", at)
    errors = meet(processes[:2], [(0, 2, at), (1, 3, at)])
    assert all_are(errors, tw.MismatchError, "world_size=2", "world_size=3")
    errors = meet(processes, [(0, 3, at), (1, 3, at), (1, 3, at)])
    assert all_are(errors, tw.MismatchError, "both claim to be rank 1")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((2, 2, "localhost:1"), tw.ConfigError, "below world_size"),
        ((-1, 2, "localhost:1"), tw.ConfigError, "rank is -1"),
        ((0, 0, "localhost:1"), tw.ConfigError, "world_size is 0"),
        ((1, 2, "localhost"), tw.ConfigError, "host:port"),
        ((0, 2, "192.0.2.77:29500"), tw.ConfigError, "cannot listen"),
        ((0, 2, {}), TypeError, "set and get"),
        ((0, 2, Folder(Path("/nowhere"))), FileNotFoundError, "nowhere"),
    ],
)
def test_a_group_that_cannot_form_says_why_at_once(arguments, kind, words):
    with pytest.raises(kind, match=words):
        tw.Group(*arguments)


def test_two_ranks_in_one_process_are_refused_rather_than_wait():
    address = free_address()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(tw.Group, 0, 2, address, timeout=3)
        with pytest.raises(tw.ConfigError, match="this process is rank 0 already"):
            tw.Group(1, 2, address)
        assert isinstance(first.exception(), tw.DeadlineError)


def connections(process):
    """How many TCP connections it has."""
    folder = Path(f"/proc/{process.pid}")
    own = set()
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    rows = [line.split() for line in (folder / "net/tcp").read_text().splitlines()[1:]]
    return sum(row[3] == "01" and f"socket:[{row[9]}]" in own for row in rows)


@pytest.fixture
def far(hosts, spawn):
    """Rank 0 here and three ranks on another host, and then those three with the relay first."""
    processes = [spawn(), *(spawn(host=2) for _ in range(3))]
    ranks = Ranks(processes, "198.18.0.1")
    eventually(lambda: sorted(map(connections, processes)) == [0, 0, 1, 1])
    return ranks, sorted((1, 2, 3), key=lambda rank: -connections(processes[rank]))


def test_a_hosts_ranks_share_one_connection_to_rank_zero_and_outlive_its_holder(far):
    ranks, (relay, waiting, victim) = far
    ranks(tw.Group.close, ranks=[relay])
    ranks.start(lambda group: group.recv(np.zeros(1), victim), ranks=[0, waiting])
    ranks.processes[victim].kill()
    errors = ranks.outcomes([0, waiting])
    assert all_are(errors, tw.PeerLostError, "has exited")
    assert [error.ranks for error in errors] == [(victim,)] * 2


def test_a_stopped_relay_is_the_only_rank_that_a_deadline_blames(far):
    ranks, (relay, waiting, other) = far
    ranks(count_ranks)
    ranks.processes[relay].freeze()
    errors = ranks.attempt(
        lambda group: group.barrier(timeout=0.5 if group.rank == waiting else 60),
        ranks=[0, waiting, other],
    )
    assert all_are(errors, tw.DeadlineError, f"stopped: rank {relay} (")
    assert [error.ranks for error in errors] == [(relay,)] * 3


def test_a_stopped_relay_hides_no_death_from_a_rank_that_waits_for_a_message(far):
    ranks, (relay, waiting, victim) = far
    ranks.processes[relay].freeze()
    ranks.processes[victim].kill()
    errors = ranks.attempt(lambda g: g.recv(np.zeros(1), victim, timeout=10), ranks=[0, waiting])
    assert all_are(errors, tw.PeerLostError, f"rank {victim} (")


@pytest.mark.parametrize("has_channels", [False, True])
def test_a_stopped_relay_hides_no_abort_from_a_rank_in_a_collective(far, has_channels):
    ranks, (relay, waiting, other) = far
    if has_channels:
        ranks(count_ranks)
    ranks.processes[relay].freeze()
    ranks.start(lambda group: group.barrier(timeout=20), ranks=[waiting, other])
    ranks(tw.Group.abort, ranks=[0])
    errors = ranks.outcomes([waiting, other])
    assert all_are(errors, tw.PeerLostError, "aborted")
    assert [error.ranks for error in errors] == [(0,)] * 2


def test_a_rank_whose_relay_dies_with_rank_zero_does_not_wait_for_rank_zero(far):
    ranks, (relay, waiting, _) = far
    ranks.processes[relay].freeze()
    ranks.processes[0].kill()
    ranks.processes[relay].kill()
    errors = ranks.attempt(lambda group: group.recv(np.zeros(1), 0, timeout=20), ranks=[waiting])
    assert all_are(errors, tw.PeerLostError, "rank 0 (", "has exited")


@pytest.mark.slow
def test_rank_zero_keeps_a_bounded_number_of_connections_and_news_passes_through_relays(spawn):
    # Without shared memory, each process counts as a host.
    ranks = Ranks([spawn(transports="tcp") for _ in range(40)])
    eventually(lambda: connections(ranks.processes[0]) == 32)
    relay = max(range(1, 40), key=lambda rank: connections(ranks.processes[rank]))
    assert ranks(count_ranks) == [40] * 40
    ranks.processes[relay].kill()
    errors = ranks.attempt(count_ranks, ranks=[rank for rank in range(40) if rank != relay])
    assert all_are(errors, tw.PeerLostError, f"rank {relay} (")
