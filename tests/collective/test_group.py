"""Every collective gives exact results, over every path and layout of ranks."""

import asyncio
import os
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest

import tensorway as tw
from support.processes import Process, eventually, kept
from support.ranks import Ranks, values

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# Either side of each change of algorithm, and none a multiple of a segment.
COUNTS = (0, 1, 5, 1000, 4097, 70_001, 1_100_003)
LAYOUTS = {
    "alone": [{}],
    "2 over shm": [{}] * 2,
    "2 over tcp": [{"transports": "tcp"}] * 2,
    "5 over shm": [{}] * 5,
    "2+2 on two hosts": [{"host": host} for host in (1, 1, 2, 2)],
    "3+2+1 on three hosts, interleaved": [{"host": host} for host in (1, 2, 1, 3, 2, 1)],
}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    between_hosts = "host" in LAYOUTS[request.param][0]
    if between_hosts:
        request.getfixturevalue("hosts")
    processes = [Process(**settings) for settings in LAYOUTS[request.param]]
    yield processes, "198.18.0.1" if between_hosts else "127.0.0.1"
    for process in processes:
        process.close()


@pytest.fixture
def ranks(layout):
    ranks = Ranks(*layout)
    yield ranks
    ranks(tw.Group.close)


def everyones(group, count, dtype=np.float32):
    return [values(rank, count, dtype) for rank in range(group.world_size)]


def roots(group):
    return {0, group.world_size // 2, group.world_size - 1}


def test_allreduce_sums_on_every_rank(ranks):
    def check(group):
        for count in COUNTS:
            mine = values(group.rank, count)
            group.allreduce(mine)
            assert np.array_equal(mine, sum(everyones(group, count)))

    ranks(check)


def test_a_rank_counts_the_bytes_that_it_receives_by_path(ranks):
    def check(group):
        def received(call, *args):
            before = tw.stats().paths
            call(*args)
            counts = {
                path: sums.collective_nbytes - getattr(before.get(path), "collective_nbytes", 0)
                for path, sums in tw.stats().paths.items()
            }
            return sum(counts.values())

        for count in COUNTS:
            mine = values(group.rank, count)
            assert received(group.broadcast, mine, 0) == (mine.nbytes if group.rank else 0)
            if group.world_size == 2:
                assert received(group.allreduce, mine) == mine.nbytes
        return {path for path, sums in tw.stats().paths.items() if sums.collective_nbytes}

    used = set().union(*ranks(check))
    opened = ranks(lambda _: {each.path for each in tw.stats().transfers})
    assert used == set().union(*opened)


def test_an_allreduce_into_other_memory_leaves_its_input_and_pairs_with_one_in_place(ranks):
    def check(group):
        for count, step in ((count, step) for count in COUNTS for step in (1, 2)):
            mine, out = np.repeat(values(group.rank, count), step)[::step], np.ones(count, "f4")
            if group.rank == step:
                group.allreduce(out := mine.copy(), "avg")
            else:
                group._allreduce_into(out, mine, "avg", timeout=None)
            assert np.array_equal(out, sum(everyones(group, count)) / np.float32(group.world_size))
            assert np.array_equal(mine, values(group.rank, count))

    ranks(check)


@pytest.mark.parametrize("how", ["late", "in the background", "strided"])
def test_a_small_blocking_call_pairs_with_one_that_is_made_another_way(ranks, how):
    def call(group, odd, method, mine, argument):
        if group.rank != odd:
            method(mine, argument)
        elif how == "late":
            time.sleep(0.0005)
            method(mine, argument)
        elif how == "strided":
            method(strided := np.repeat(mine, 2)[::2], argument)
            mine[:] = strided
        else:
            method(mine, argument, async_op=True).wait()
        return mine

    def check(group):
        size, allowed = group.world_size, os.sched_getaffinity(0)
        # Either side of what goes with a header, in the engine and without it.
        for count in 0, 1, 1024, 1025, 4096, 4097, 16384, 16385:
            for odd, root in (0, 0), (size - 1, 0), (size // 2, size - 1):
                mean = call(group, odd, group.allreduce, values(group.rank, count), "avg")
                assert np.array_equal(mean, sum(everyones(group, count)) / np.float32(size))
                copy = call(group, odd, group.broadcast, values(group.rank, count), root)
                assert np.array_equal(copy, values(root, count))
        assert os.sched_getaffinity(0) == allowed

    ranks(check)


def test_an_average_is_divided_once_by_every_algorithm(ranks):
    def check(group):
        for count in COUNTS:
            expected = sum(everyones(group, count)) / np.float32(group.world_size)
            mine, at_root, part = (values(group.rank, count) for _ in range(3))
            group.reducescatter(part, [mine] * group.world_size, "avg")
            group.allreduce(mine, "avg")
            group.reduce(at_root, 0, "avg")
            assert np.array_equal(mine, expected) and np.array_equal(part, expected)
            assert group.rank > 0 or np.array_equal(at_root, expected)

    ranks(check)


def averages(group, mine):
    """What each collective makes of `mine`, on the ranks that get a result."""
    everywhere, at_root, part = mine.copy(), mine.copy(), np.zeros_like(mine)
    group.allreduce(everywhere, "avg")
    group.reduce(at_root, root := group.world_size // 2, "avg")
    group.reducescatter(part, [mine] * group.world_size, "avg")
    return [everywhere, part, *([at_root] if group.rank == root else [])]


def test_an_average_of_integers_is_exact_up_to_their_limits(ranks):
    def check(group):
        for dtype in map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            draw = np.random.default_rng(0).integers
            rows = draw(low, high, (group.world_size, 101), dtype, endpoint=True)
            rows[:, :2] = low, high
            sums = rows.astype(object).sum(0)
            means = (np.sign(sums) * (abs(sums) // group.world_size)).astype(dtype)
            for count in 101, 4097, 300_001 // dtype.itemsize:
                for got in averages(group, np.resize(rows[group.rank], count)):
                    assert np.array_equal(got, np.resize(means, count))

    ranks(check)


def test_an_average_of_floats_neither_overflows_nor_loses_small_values(ranks):
    def check(group):
        size, bits = group.world_size, []
        for dtype, count in ((d, count) for d in ("f2", "f4", "f8") for count in COUNTS[3:6]):
            info = np.finfo(dtype)
            equal = [info.max, -info.max, info.tiny, 8 * info.smallest_subnormal, 0, np.inf, np.nan]
            rows = np.random.default_rng(0).uniform(0.5, 1, (size, 50)) * float(info.max)
            rows = np.hstack([[equal] * size, rows]).astype(dtype)
            means = np.resize(rows.astype(np.longdouble).mean(0), count)
            # Only float16 is summed exactly. The others are rounded once for each rank.
            relative = info.eps / 2 if dtype == "f2" else size * info.eps / 2
            absolute = 0 if dtype == "f2" else info.smallest_subnormal
            for got in (results := averages(group, np.resize(rows[group.rank], count))):
                assert np.allclose(got, means, relative, absolute, equal_nan=True), (dtype, count)
            bits.append(results[0].tobytes())
        return bits

    first, *others = ranks(check)
    assert all(other == first for other in others)


def test_broadcast_and_reduce_take_any_root_and_change_no_other_input(ranks):
    def check(group):
        for count, root in ((count, root) for count in COUNTS for root in roots(group)):
            mine = values(group.rank, count)
            mine.flags.writeable = group.rank == root
            group.reduce(mine, root)
            total = sum(everyones(group, count))
            assert np.array_equal(mine, total if group.rank == root else values(group.rank, count))
            mine.flags.writeable = group.rank != root
            group.broadcast(mine, root)
            assert np.array_equal(mine, total)

    ranks(check)


def test_allgather_and_reducescatter_take_one_tensor_or_a_list(ranks):
    def check(group):
        size, me = group.world_size, group.rank
        for count, form in ((count // 3, form) for count in COUNTS for form in (np.asarray, list)):
            out = np.zeros((size, count), np.float32)
            group.allgather(form(out), values(me, count))
            assert np.array_equal(out, everyones(group, count))
            part, whole = np.zeros(count, np.float32), values(me, size * count)
            group.reducescatter(part, form(whole.reshape(size, count)))
            assert np.array_equal(
                part, sum(everyones(group, size * count)).reshape(size, count)[me]
            )
            assert np.array_equal(whole, values(me, size * count))

    ranks(check)


def test_gather_and_scatter_take_any_root(ranks):
    def check(group):
        for count, root in ((count // 3, root) for count in COUNTS for root in roots(group)):
            out = np.zeros((group.world_size, count), np.float32) if group.rank == root else None
            group.gather(out, values(group.rank, count), root)
            assert out is None or np.array_equal(out, everyones(group, count))
            back = np.zeros(count, np.float32)
            group.scatter(back, out, root)
            assert np.array_equal(back, values(group.rank, count))

    ranks(check)


def test_alltoall_splits_evenly_or_by_the_given_sizes(ranks):
    def check(group):
        me, everyone = group.rank, range(group.world_size)
        for rows in (lambda a, b: 3, lambda a, b: (a + 2 * b) % 3 * 150_001):

            def part(sender, receiver, rows=rows):
                return values(sender * 8 + receiver, 2 * rows(sender, receiver)).reshape(-1, 2)

            expected = np.concatenate([part(rank, me) for rank in everyone])
            out, sent = np.zeros_like(expected), [part(me, rank) for rank in everyone]
            splits = [rows(rank, me) for rank in everyone], [rows(me, rank) for rank in everyone]
            group.alltoall(out, np.concatenate(sent), *(splits if rows(0, 0) == 0 else ()))
            assert np.array_equal(out, expected)
            outs = [np.zeros_like(part(rank, me)) for rank in everyone]
            group.alltoall(outs, sent)
            assert np.array_equal(np.concatenate(outs), expected)

    ranks(check)


def test_strided_tensors_are_taken_in_row_major_order_and_their_gaps_left_alone(ranks):
    def check(group):
        for side in (3, 700):
            base = np.full((side, 2 * side), -1, np.float32)
            views = [base[:, ::2], base[:, :side].T, base[::-1, :side]]
            mine = views[group.rank % 3]
            mine[:] = values(group.rank, side * side).reshape(side, side)
            out = np.zeros((group.world_size, side, side), np.float32).transpose(0, 2, 1)
            group.allgather(out, mine)
            assert np.array_equal(out.reshape(group.world_size, -1), everyones(group, side * side))
            group.allreduce(mine)
            assert np.array_equal(mine.ravel(), sum(everyones(group, side * side)))
            assert np.count_nonzero(base == -1) == side * side

    ranks(check)


def test_a_list_of_mixed_types_is_one_operation_and_tied_tensors_count_once(ranks):
    forms = [(3, np.float64), (200_001, np.float32), (0, np.int8), (7, np.int64), (5, np.float32)]

    def check(group):
        mine = [values(group.rank, *form) for form in forms]
        out = [[np.zeros(*form) for form in forms] for _ in range(group.world_size)]
        group.allgather(out, mine)
        group.allreduce([*mine, mine[1], mine[0][:]])
        for index, form in enumerate(forms):
            assert np.array_equal([entry[index] for entry in out], everyones(group, *form))
            assert np.array_equal(mine[index], sum(everyones(group, *form)))

    ranks(check)


def test_an_input_may_lie_anywhere_within_the_output(ranks):
    def check(group):
        size, me = group.world_size, group.rank
        for count, slot in ((count, slot) for count in (5, 300_001) for slot in (me, 0)):
            table = np.zeros((size, count), np.float32)
            table[slot] = values(me, count)
            group.allgather(table, table[slot])
            assert np.array_equal(table, everyones(group, count))
            group.alltoall(table, table)
            assert np.array_equal(table, [values(me, count)] * size)
            group.reducescatter(table[slot], table)
            assert np.array_equal(table[slot], sum(everyones(group, count)))

    ranks(check)


def test_an_input_within_the_output_has_what_an_earlier_call_wrote(ranks):
    def check(group):
        table = np.ones((group.world_size, 300_001), np.float32)
        group.allreduce(table, async_op=True)
        group.alltoall(table, table)
        assert (table == group.world_size).all()

    ranks(check)


def test_rounding_and_nans_give_the_same_bits_on_every_rank_and_every_run(ranks):
    def reduce(group):
        results = []
        for count, op in ((count, op) for count in COUNTS[3:] for op in ("sum", "min")):
            bits = np.random.default_rng(group.rank).integers(0, 2**16, count, dtype=np.uint16)
            group.allreduce(bits.view(np.float16), op)
            results.append(bits.tobytes())
        return results

    first, *others = ranks(reduce) + ranks(reduce)
    assert all(other == first for other in others)


def test_calls_in_the_background_keep_their_order_and_need_no_waiting_thread(ranks):
    def check(group):
        tensors = [values(group.rank, count) for count in COUNTS * 3]
        works = [group.allreduce(tensor, async_op=True) for tensor in tensors]
        works.append(group.broadcast(tensors[3], group.world_size - 1, async_op=True))
        eventually(works[0].is_completed)
        group.barrier()
        assert all(work.is_completed() and work.wait() is None for work in works)
        assert all(np.array_equal(t, sum(everyones(group, len(t)))) for t in tensors)

        async def awaited():
            await group.allreduce(tensors[-1], "max", async_op=True)

        asyncio.run(awaited())

    ranks(check)


def test_messages_are_matched_by_tag_and_overtake_collectives(ranks):
    def check(group):
        size, me = group.world_size, group.rank
        after, before = (me + 1) % size, (me - 1) % size
        if size == 1:
            return
        sends = [group.isend(values(me + tag, n), after, tag) for tag, n in enumerate(COUNTS)]
        sends += [group.isend(values(order, 3), after, -1) for order in range(3)]
        group.barrier()
        for tag, count in reversed(list(enumerate(COUNTS))):
            out = np.zeros(count, np.float32)
            assert group.recv(out, before if tag % 2 else None, tag) == before
            assert np.array_equal(out, values(before + tag, count))
        outs = [np.zeros(3, np.float32) for _ in range(3)]
        assert [work.wait() for work in [group.irecv(out, tag=-1) for out in outs]] == [before] * 3
        assert np.array_equal(outs, [values(order, 3) for order in range(3)])
        for work in sends:
            work.wait()

    ranks(check)


def test_one_thread_can_send_while_another_is_blocked_in_a_receive(ranks):
    def check(group):
        size, me = group.world_size, group.rank
        for _ in range(20 if size > 1 else 0):
            out = np.zeros(50_000, np.float32)
            receiver = threading.Thread(target=group.recv, args=(out, (me - 1) % size))
            receiver.start()
            group.barrier()
            group.send(values(me, 50_000), (me + 1) % size)
            receiver.join()
            assert np.array_equal(out, values((me - 1) % size, 50_000))

    ranks(check)


def test_groups_may_overlap(layout, ranks):
    processes, host = layout
    evens = Ranks(processes[::2], host)

    def start(group):
        mine = values(group.rank, 500_000)
        kept["pending"] = mine, group.allreduce(mine, async_op=True)

    def finish(group):
        mine, work = kept.pop("pending")
        work.wait()
        assert np.array_equal(mine, sum(everyones(group, 500_000)))

    even_ranks = range(0, len(processes), 2)
    ranks(start, ranks=even_ranks)
    sums = evens(lambda group: (mine := np.ones(1), group.allreduce(mine))[0][0])
    assert sums == [len(even_ranks)] * len(even_ranks)
    ranks(start, ranks=range(1, len(processes), 2))
    ranks(finish)
    evens(tw.Group.close)
