"""A group that cannot go on says why on every rank, and its processes can form another."""

import contextlib
import mmap
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import tensorway as tw
from support.processes import Process, eventually, kept
from support.ranks import Ranks, all_are, count_ranks, values

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def can_form_again(processes):
    return Ranks(processes)(count_ranks) == [len(processes)] * len(processes)


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


DISAGREEMENTS = [
    (lambda g, odd: g.barrier() if odd else g.allreduce(zeros(4)), "barrier()", "allreduce(4 x"),
    (lambda g, odd: g.broadcast(zeros(4), g.rank if odd else 0), "root=0", "root=3"),
    (lambda g, odd: g.allreduce(zeros(4, "i4" if odd else "f4")), "4 x int32", "4 x float32"),
    (lambda g, odd: g.allreduce(zeros(3_000_000 if odd else 4)), "3000000 x", "(4 x"),
    (lambda g, odd: g.reduce(zeros(4), 0, "max" if odd else "sum"), "op=max", "op=sum"),
    (lambda g, odd: g.gather(zeros(16), zeros(5 if odd else 4)), "5 x float32", "4 x float32"),
    (lambda g, odd: g.allreduce([zeros(3 + odd), zeros(4 - odd)]), "7 elements in 2", "layout"),
    (lambda g, odd: g.alltoall(zeros(4 + odd), zeros(4), [1, 1, 1 + odd, 1]), "receiving 2 x"),
]


def test_ranks_that_disagree_all_see_both_calls(processes):
    for call, *words in DISAGREEMENTS:
        ranks = Ranks(processes)
        ranks(count_ranks)
        errors = ranks.attempt(lambda group, call=call: call(group, group.rank == 3))
        assert all_are(errors, tw.MismatchError, "rank 3 called", *words)
        assert all(len(error.ranks) == 2 and error.ranks[1] == 3 for error in errors)
        assert all_are(ranks.attempt(tw.Group.barrier), tw.MismatchError)
    assert can_form_again(processes)


def test_ranks_that_have_long_agreed_still_see_that_one_call_differs(nearby):
    def calls(group, last):
        for _ in range(200):
            group.allreduce(zeros(4))
        try:
            last(group, mine := np.ones(4, np.float32))
        finally:
            assert (mine == 1).all()

    for last in (
        lambda group, mine: group.allreduce(mine, "max" if group.rank else "sum"),
        lambda group, mine: group.allreduce(mine.view("i4") if group.rank else mine),
        lambda group, mine: group.allreduce(mine[group.rank :]),
        lambda group, mine: group.broadcast(mine, group.rank),
        lambda group, mine: group.broadcast(mine, 1 - group.rank),
    ):
        errors = Ranks(nearby[:2]).attempt(calls, last)
        assert all_are(errors, tw.MismatchError, "rank 0 called", "rank 1 called")


def test_a_message_of_another_size_is_refused_and_not_written(processes):
    def exchange(group, count):
        if group.rank == 0:
            group.send(np.ones(count, np.float32), 1)
            return group.barrier()
        try:
            return group.recv(out := zeros(count + 1), 0)
        finally:
            assert not out.any()

    for count in (4, 1_000_000):
        errors = Ranks(processes[:2]).attempt(exchange, count)
        assert all_are(errors, tw.MismatchError, f"send({count} x", f"recv({count + 1} x")


WRONG_CALLS = [
    (lambda g: g.allreduce("text"), TypeError, "not str"),
    (lambda g: g.allreduce(zeros(2), "median"), tw.ConfigError, "one of sum"),
    (lambda g: g.allreduce(zeros(2), "bxor"), tw.MismatchError, "bxor means nothing for float32"),
    (lambda g: g.allreduce(zeros(2, ">f4")), tw.MismatchError, ">f4"),
    (lambda g: g.allreduce(np.broadcast_to(zeros(1), 3)), TypeError, "read-only"),
    (lambda g: g.allreduce([(x := zeros(4))[:3], x[1:]]), tw.MismatchError, "share memory"),
    (lambda g: g.allreduce(zeros(2), timeout=-1), tw.ConfigError, "timeout"),
    (lambda g: g.broadcast(zeros(2), 2), tw.ConfigError, "has 2 ranks"),
    (lambda g: g.broadcast(zeros(2), -1), tw.ConfigError, "root is -1"),
    (lambda g: g.allgather(zeros(5), zeros(2)), tw.MismatchError, "output has 5 x float32"),
    (lambda g: g.allgather(zeros(4, "i4"), zeros(2)), tw.MismatchError, "int32"),
    (lambda g: g.allgather([zeros(1), zeros(3)], zeros(2)), tw.MismatchError, "out[1] has 3"),
    (lambda g: g.reducescatter(zeros(2), [zeros(4)]), tw.MismatchError, "1 entries"),
    (lambda g: g.alltoall(zeros(3), zeros(3)), tw.MismatchError, "split 2 ways"),
    (lambda g: g.send(zeros(1), g.rank), tw.ConfigError, "this rank"),
    (lambda g: g.send(zeros(1), 1 - g.rank, -(2**63)), tw.ConfigError, "tag is"),
]


def test_wrong_arguments_on_every_rank_leave_the_group_usable(nearby):
    ranks = Ranks(nearby[:2])
    for call, kind, words in WRONG_CALLS:
        errors = ranks.attempt(call)
        assert all_are(errors, kind, words) and all_are(errors, tw.Error)
        assert ranks(count_ranks) == [2, 2]


def test_wrong_arguments_on_one_rank_fail_the_others_rather_than_pair_with_its_next_call(nearby):
    ranks = Ranks(nearby[:3])
    own, *others = ranks.attempt(lambda g: g.gather(zeros(5), zeros(2)))
    assert all_are([own], tw.MismatchError, "output has 5")
    assert all_are(others, tw.MismatchError, "rank 0 called a collective with wrong arguments")


def timed(call):
    def run(group):
        try:
            while True:
                call(group)
        except tw.Error as error:
            return error, time.monotonic()

    return run


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    "call",
    [
        lambda group: group.allreduce(zeros(2_000_000)),
        lambda group: group.broadcast(zeros(1), 1),
        lambda group: group.recv(zeros(1), (group.rank + 1) % 4),
    ],
    ids=["in a large allreduce", "in small broadcasts", "in a ring of receives"],
)
def test_a_killed_rank_is_named_on_every_other_within_two_seconds(processes, victim, call):
    ranks = Ranks(processes)
    ranks(count_ranks)
    ranks.start(timed(call))
    time.sleep(0.05)
    processes[victim].kill()
    killed_at, survivors = time.monotonic(), [rank for rank in range(4) if rank != victim]
    errors, times = zip(*ranks.outcomes(survivors), strict=True)
    assert all_are(errors, tw.PeerLostError, f"rank {victim} (", f"pid {processes[victim].pid})")
    assert max(times) - killed_at < 2 and {error.ranks for error in errors} == {(victim,)}
    assert can_form_again([processes[rank] for rank in survivors])


def test_a_killed_rank_is_named_although_the_rank_that_needs_it_is_late(processes):
    ranks = Ranks(processes)
    ranks.start(timed(count_ranks), ranks=[0, 1])
    processes[3].kill()
    errors, _ = zip(*ranks.outcomes([0, 1]), strict=True)
    assert all_are([*errors, *ranks.attempt(count_ranks, ranks=[2])], tw.PeerLostError, "rank 3 (")


def test_a_killed_rank_is_named_by_a_rank_that_waits_only_for_a_late_one(nearby):
    for victim, waiting in (3, 0), (0, 3):
        ranks = Ranks(members := [*nearby[:victim], Process(), *nearby[victim:3]])
        ranks(count_ranks)
        ranks.start(timed(count_ranks), ranks=[waiting])
        time.sleep(0.05)
        members[victim].close()
        killed_at, ((error, failed_at),) = time.monotonic(), ranks.outcomes([waiting])
        assert all_are([error], tw.PeerLostError, f"rank {victim} (") and failed_at - killed_at < 2


LEAVINGS = {
    "closes": lambda ranks, rank: ranks(tw.Group.close, ranks=[rank]),
    "is killed": lambda ranks, rank: ranks.processes[rank].kill(),
}


@pytest.mark.parametrize(("leaver", "how"), [(0, "closes"), (0, "is killed"), (1, "is killed")])
def test_a_rank_that_has_gone_fails_only_those_who_need_it(processes, leaver, how):
    def listen(group):
        kept["idle"] = group.irecv(zeros(1), leaver), group.isend(zeros(100_000), leaver)
        kept["any"] = group.irecv(kept.setdefault("out", zeros(3)))
        with pytest.raises(tw.DeadlineError, match="wait for"):
            kept["any"].wait(1.2)

    ranks, other = Ranks(processes), 1 - leaver
    ranks.start(listen, ranks=[2])
    LEAVINGS[how](ranks, leaver)
    assert ranks.outcomes([2]) == [None]
    ranks(lambda group: group.send(np.ones(3, np.float32), 2), ranks=[other])
    assert ranks(lambda _: (kept["any"].wait(), kept["out"].sum()), ranks=[2]) == [(other, 3)]
    assert ranks(lambda _: all(work.is_completed() for work in kept["idle"]), ranks=[2]) == [True]
    # Rank 3 has opened no channel, so only news of it can end these waits.
    ranks.start(timed(lambda group: group.recv(zeros(1), 3)), ranks=[2])
    ranks.start(timed(lambda group: group.recv(zeros(1), 2)), ranks=[other])
    processes[3].kill()
    killed_at, (errors, times) = time.monotonic(), zip(*ranks.outcomes([2, other]), strict=True)
    assert all_are(errors, tw.PeerLostError, f"pid {processes[3].pid}) has exited")
    assert max(times) - killed_at < 2


def test_a_receive_from_any_rank_goes_on_until_the_last_has_left(nearby):
    def listen(group):
        kept["any"] = group.irecv(zeros(1))
        kept["any"].wait(1.2)

    ranks = Ranks(nearby)
    for rank in 0, 1:
        ranks(tw.Group.close, ranks=[rank])
    assert all_are(ranks.attempt(listen, ranks=[2]), tw.DeadlineError, "wait for")
    ranks(tw.Group.close, ranks=[3])
    errors = ranks.attempt(lambda _: kept["any"].wait(2), ranks=[2])
    assert all_are(errors, tw.PeerLostError, "rank 3 (", "has left")


@pytest.mark.parametrize(("leaver", "ending"), [(0, "thaw"), (0, "kill"), (2, "thaw")])
def test_a_collective_outlasts_a_rank_that_has_finished_it(nearby, leaver, ending):
    receiver, slow, count = 2 - leaver, 1, 32 << 20

    def start(group):
        sizes = [count if rank == slow else 1 for rank in range(3)]
        gives = [sizes[group.rank] * (rank == receiver) for rank in range(3)]
        takes = sizes if group.rank == receiver else [0] * 3
        out, mine = zeros(sum(takes), "u1"), np.ones(sum(gives), "u1")
        # Bytes that lie apart move slowly, so the receiver can stop their sender midway.
        mine = np.repeat(mine, 2)[::2]
        kept["call"] = out, group.alltoall(out, mine, takes, gives, async_op=True)
        while group.rank == receiver and not out[1]:
            pass
        if group.rank == receiver:
            os.kill(pids[slow], signal.SIGSTOP)

    def finish(group, timeout=None):
        out, work = kept["call"]
        work.wait(timeout)
        return out.all()

    ranks, pids = Ranks(nearby[:3]), [process.pid for process in nearby]
    ranks.start(start)
    ranks.outcomes([receiver, leaver])
    ranks(finish, ranks=[leaver])
    nearby[leaver].kill()
    assert all_are(ranks.attempt(finish, 1.2, ranks=[receiver]), tw.DeadlineError, "wait for")
    getattr(nearby[slow], ending)()
    if ending == "kill":
        errors = ranks.attempt(finish, 2, ranks=[receiver])
        assert all_are(errors, tw.PeerLostError, f"pid {pids[slow]}) has exited")
    else:
        ranks.outcomes([slow])
        assert ranks(finish, ranks=[receiver]) == [True]


def test_a_message_that_times_out_unmatched_fails_alone_and_never_arrives(processes):
    def give_up(group):
        works = [
            group.isend(np.ones(100_000), 1, timeout=0.2),
            group.irecv(out := np.zeros(1), 1, timeout=0.2),
        ]
        for call in [work.wait for work in works] + [lambda: group.recv(out, timeout=0.1)]:
            with pytest.raises(tw.DeadlineError) as caught:
                call()
            assert not caught.value.out_touched
        return out

    def exchange(group):
        count = 100_000 if group.rank == 0 else 1
        sending = group.isend(np.full(count, 2.0), 1 - group.rank)
        group.recv(out := np.zeros(100_001 - count))
        sending.wait()
        return (out == 2).all() and count_ranks(group)

    ranks = Ranks(processes[:2])
    ranks(give_up, ranks=[0])
    assert ranks(exchange) == [2, 2]


def test_the_groups_timeout_counts_for_a_message_only_while_it_is_waited_for(nearby):
    def idle(group):
        group._group.set_timeout(0.3)
        out, peer = np.zeros(100_000), 1 - group.rank
        works = [group.irecv(out, peer, 1), group.isend(np.ones(100_000), peer, 2)]
        with pytest.raises(tw.DeadlineError, match="wait for"):
            works[0].wait(0.6)
        with pytest.raises(tw.DeadlineError, match="timed out after 300"):
            group.irecv(zeros(1), peer, 3).wait()
        group._group.set_timeout(60)
        group.barrier()  # The peer may still be in its own first wait.
        works += [group.isend(np.ones(100_000), peer, 1), group.irecv(np.zeros(100_000), peer, 2)]
        assert [work.wait() for work in works[::-1][:2]] == [peer, None]
        assert [work.wait() for work in works[:2]] == [peer, None] and out.all()
        group.barrier()

    Ranks(nearby[:2])(idle)


def test_a_first_message_to_a_stopped_rank_delays_no_other(nearby):
    def send(group):
        kept["stuck"] = group.isend(zeros(1), 1)
        group.send(np.ones(1), 2, timeout=10)

    ranks = Ranks(nearby[:3])
    nearby[1].freeze()
    ranks(send, ranks=[0])
    assert ranks(lambda group: group.recv(np.zeros(1)), ranks=[2]) == [0]


@pytest.mark.parametrize("calls", [["recv"], ["recv", "recv", "wait"]], ids=["one", "three"])
def test_a_process_that_exits_while_its_threads_listen_fails_nobody(nearby, calls):
    def listen(group):
        waits = {"recv": lambda: group.recv(zeros(1)), "wait": lambda: group.irecv(zeros(1)).wait()}
        for call in calls:
            threading.Thread(target=waits[call], daemon=True).start()
        # Keeps the exiting process alive while those calls are stopped.
        sys.lingering = type("Lingering", (), {"__del__": lambda _, nap=time.sleep: nap(0.3)})()

    with contextlib.closing(Process()) as leaving:
        ranks = Ranks([*nearby[:2], leaving])
        ranks(listen, ranks=[2])
        leaving.popen.stdin.close()
        assert leaving.popen.wait(20) == 0
    ranks(lambda g: g.recv(zeros(1)) if g.rank else g.send(zeros(1), 1), ranks=[0, 1])


def test_a_call_that_waits_in_an_executor_does_not_keep_the_process_from_exiting(nearby):
    def wait_in_executor(group):
        kept["executor"] = executor = ThreadPoolExecutor()
        executor.submit(group.recv, zeros(1))
        executor.submit(lambda: group.barrier(async_op=True).wait())

    with contextlib.closing(Process()) as leaving:
        Ranks([nearby[0], leaving])(wait_in_executor, ranks=[1])
        leaving.popen.stdin.close()
        assert leaving.popen.wait(20) == 0


def test_a_read_only_array_is_written_only_if_nobody_else_can_see_its_memory(nearby, tmp_path):
    def check(group):
        (ones := np.ones(4)).flags.writeable = False
        unpickled = pickle.loads(pickle.dumps(ones, 5))
        group.allreduce(unpickled[::2])
        assert unpickled.tolist() == [2, 1, 2, 1] and not unpickled.flags.writeable
        held = ones.tobytes()
        (protected := np.frombuffer(bytearray(held))).flags.writeable = False
        with (tmp_path / "file").open("rb") as file:
            mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        for array in ones, ones[1:], protected, np.frombuffer(held), mapped:
            with pytest.raises(TypeError, match=r"read-only.*array\.copy\(\)"):
                group.allreduce(array)
            assert (array == 1).all()

    np.ones(4).tofile(tmp_path / "file")
    Ranks(nearby[:2])(check)


def test_a_deadline_names_the_late_rank_and_the_stopped_one(processes):
    ranks = Ranks(processes)
    ranks(count_ranks)
    processes[3].freeze()
    errors = ranks.attempt(lambda g: g.barrier(timeout=1 if g.rank else 60), ranks=[0, 1])
    assert all_are(errors, tw.DeadlineError, "not called by: rank 2 (", "stopped: rank 3 (")
    assert [error.ranks for error in errors] == [(2, 3)] * 2
    processes[3].thaw()
    assert all_are(ranks.attempt(count_ranks, ranks=[2, 3]), tw.DeadlineError, "rank 1 timed out")
    assert can_form_again(processes)


def test_a_deadline_names_a_stopped_rank_zero_even_on_first_use(processes):
    ranks = Ranks(processes[:3])
    processes[0].freeze()
    errors = ranks.attempt(lambda group: group.barrier(timeout=0.3), ranks=[1, 2])
    assert all_are(errors, tw.DeadlineError, "rank 0 (", "does not answer")


def test_a_receive_that_times_out_names_the_sender(nearby):
    ranks = Ranks(nearby[:2])
    errors = ranks.attempt(lambda group: group.recv(zeros(1), 0, 7, timeout=0.1), ranks=[1])
    assert all_are(errors, tw.DeadlineError, "tag=7", "waiting for rank 0 (")


def test_a_wait_that_times_out_leaves_its_call_running(nearby):
    def start(group):
        kept["work"] = group.allreduce(kept.setdefault("one", np.ones(1)), async_op=True)
        kept["work"].wait(0.05)

    ranks = Ranks(nearby[:2])
    assert all_are(ranks.attempt(start, ranks=[0]), tw.DeadlineError, "wait for allreduce")
    assert ranks(count_ranks, ranks=[1]) == [2]
    assert ranks(lambda _: (kept["work"].wait(), kept["one"][0]), ranks=[0]) == [(None, 2)]


def test_an_abort_from_another_thread_ends_every_ranks_call(processes):
    def wait(group):
        if group.rank == 1:
            threading.Timer(0.1, group.abort, ["the loss is NaN"]).start()
        return group.recv(zeros(1)) if group.rank % 2 else group.barrier()

    errors = Ranks(processes).attempt(wait)
    assert all_are(errors, tw.PeerLostError, "rank 1 (", "aborted the group: the loss is NaN")
    assert [error.ranks for error in errors] == [(1,)] * 4


@pytest.mark.parametrize("behind_another", [False, True])
def test_ctrl_c_ends_a_collective_and_the_others_hear_of_it(nearby, behind_another):
    def wait(group):
        if behind_another:
            group.irecv(zeros(1))
            time.sleep(0.05)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        group.barrier()

    ranks = Ranks(nearby[:3])
    ranks.start(tw.Group.barrier, ranks=[0])
    assert all_are(ranks.attempt(wait, ranks=[1]), KeyboardInterrupt)
    assert all_are(ranks.outcomes([0]), tw.PeerLostError, "rank 1 was interrupted")


@pytest.mark.parametrize("leave", [tw.Group.close, tw.Group.abort, lambda _: os._exit(0)])
def test_a_rank_that_has_finished_may_go_at_once(processes, leave):
    def last_words(group):
        mine = values(group.rank, 4_000_000)
        group.broadcast(mine)
        return leave(group) if group.rank == 0 else np.array_equal(mine, values(0, 4_000_000))

    ranks = Ranks(processes)
    assert ranks.attempt(last_words)[1:] == [True] * 3
    assert all_are(ranks.attempt(count_ranks, ranks=[1, 2, 3]), tw.PeerLostError, "rank 0 (")


def test_a_message_outlives_a_sender_that_has_left(processes):
    ranks = Ranks(processes[:2])
    ranks(lambda group: (group.send(np.ones(3), 1), group.close()), ranks=[0])
    assert ranks(lambda g: (g.recv(out := np.zeros(3)), list(out)), ranks=[1]) == [(0, [1, 1, 1])]
    errors = ranks.attempt(lambda group: group.recv(zeros(3)), ranks=[1])
    assert all_are(errors, tw.PeerLostError, "has left the group")


def test_a_forked_child_cannot_use_the_group_and_does_not_harm_it(nearby):
    def fork(group):
        if (child := os.fork()) == 0:
            try:
                group.barrier()
            except tw.ConfigError:
                group.close()
                os._exit(0)
            os._exit(1)
        return os.waitpid(child, 0)[1], count_ranks(group)

    ranks = Ranks(nearby[:2])
    ranks(count_ranks)
    assert ranks(fork) == [(0, 2)] * 2


def resources():
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), "channel" in maps


def test_dropping_a_group_frees_its_descriptors_threads_and_rings(processes):
    def use(group):
        group.alltoall(zeros(4), zeros(4), async_op=True).wait()
        kept.clear()

    Ranks(processes)(lambda _: kept.clear())
    before = [process(resources) for process in processes]
    for _ in range(5):
        Ranks(processes)(use)
    for process, most in zip(processes, before, strict=True):
        eventually(lambda process=process, most=most: np.all(np.array(process(resources)) <= most))


def test_memory_does_not_grow_with_the_message(processes):
    def peak(group):
        def mebibytes():
            status = Path("/proc/self/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) / 1024

        whole, part = np.ones(32 << 20, np.float32), np.ones(8 << 20, np.float32)
        Path("/proc/self/clear_refs").write_text("5")  # Forgets earlier peaks.
        before = mebibytes()
        group.allreduce(whole)
        group.reduce(whole, 1)
        group.reducescatter(part, whole)
        group.allgather(whole, part)
        return mebibytes() - before

    assert max(Ranks(processes)(peak)) < 16
