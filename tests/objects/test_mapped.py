"""A large result from this host is a mapping of its source's memory, and keeps every promise."""

import ctypes
import multiprocessing
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from support.observe import memory
from support.processes import eventually, kept
from support.ranks import free_address
from support.samples import MIB, is_noise, noise
from tensorway._transfer import hold

SIZE = 8 * MIB
PR_SET_THP_DISABLE = 41


@pytest.fixture(autouse=True)
def _needs_huge_pages():
    with tw.put(noise(0, SIZE)) as ref:
        tw.get(ref)
    if "no huge pages" in (tw.stats().transfers[-1].fallback or ""):
        pytest.skip("this kernel gives a memfd no huge pages")


def put(seed, nbytes=SIZE):
    return tw.put(noise(seed, nbytes))


def keep(ref, name="result", part=None):
    """Gets a value and keeps it, or one part of it. Returns how many bytes were mapped."""
    value = tw.get(ref)
    kept[name] = value if part is None else value[part]
    return tw.stats().transfers[-1].mapped


def holds(seed, name="result", nbytes=SIZE):
    return is_noise(kept[name], seed, nbytes)


def churn():
    """Gives the pool every chance to reuse or free what it has."""
    for seed in range(900, 903):
        put(seed).release()
    tw.trim()


def pool(process):
    return process(tw.stats).pool


def file_memory(pid):
    """The memory behind the files of values that a process has open."""
    links = [path for path in Path(f"/proc/{pid}/fd").iterdir() if "values" in os.readlink(path)]
    return sum({(stat := path.stat()).st_ino: stat.st_blocks * 512 for path in links}.values())


def test_readers_share_one_copy_and_each_may_write_its_own(spawn):
    def write():
        kept["result"][MIB : 2 * MIB] = 0

    source, readers = spawn(), [spawn(), spawn()]
    ref = source(put, 1)
    for reader in (*readers, source):
        reader(tw.get, source(tw.put, 0))
        before = memory(reader.pid, "RssAnon")
        assert reader(keep, ref) == SIZE
        assert memory(reader.pid, "RssAnon") - before < SIZE / 2
        assert pool(reader).mapped == SIZE
    readers[0](write)
    source(write)
    assert readers[1](holds, 1) and is_noise(tw.get(ref), 1, SIZE)
    expected = noise(1, SIZE)
    expected[MIB : 2 * MIB] = 0
    assert np.array_equal(readers[0](lambda: kept["result"]), expected)


def test_a_value_named_twice_in_a_batch_gives_two_results():
    with tw.put([noise(seed, 600_000) for seed in range(4)]) as many, put(1) as one:
        first, second, third, fourth = tw.get([one, one, many, many])
    for array in (first, *third):
        array[:] = 0
    assert is_noise(second, 1, SIZE) and all(map(is_noise, fourth, range(4), [600_000] * 4))


def test_buffers_of_odd_sizes_are_mapped_aligned_and_right(spawn, peer):
    sizes = [3, MIB + 1, 8, 70_001, 5000, 70_003, 0, *[300_007] * 4, 2 * MIB]

    def check(ref):
        arrays = tw.get(ref)
        assert all(map(is_noise, arrays, range(len(sizes)), sizes))
        assert all(array.ctypes.data % 64 == 0 for array in arrays if array.size)
        assert is_noise(tw.get(ref[7]), 7, sizes[7])
        return tw.stats().transfers[-2]

    ref = spawn()(lambda: tw.put([noise(*each) for each in enumerate(sizes)]))
    transfer = peer(check, ref)
    assert transfer.nbytes == sum(sizes)
    assert transfer.mapped == (sum(sizes) - 11 if transfer.path == "shm" else 0)


@pytest.mark.parametrize("size", [4097, 32 << 10])
def test_small_tensors_are_mapped_whatever_lies_before_them(spawn, size):
    ref = spawn()(lambda: tw.put([noise(0, 8), *(noise(seed, size) for seed in range(512))]))
    arrays = tw.get(ref)[1:]
    assert tw.stats().transfers[-1].mapped == 512 * size
    assert all(map(is_noise, arrays, range(512), [size] * 512))


def test_a_result_stays_whole_after_the_release_and_then_its_memory_is_used_again(spawn):
    source, reader = spawn(), spawn()
    ref = source(put, 1)
    assert reader(keep, ref) == SIZE
    ref.release()
    source(churn)
    assert reader(holds, 1)
    assert (pool(source).used, pool(source).kept) == (0, SIZE)
    reader(kept.clear)
    warm = pool(source)
    assert warm.kept == 0 and warm.reserved >= SIZE
    ref = source(put, 2)
    assert pool(source).reserved == warm.reserved


def test_a_result_outlives_its_source_and_keeps_none_of_its_other_memory(spawn):
    source, reader = spawn(), spawn()
    ref = source(lambda: tw.put([noise(seed, SIZE) for seed in range(6)]))
    assert reader(keep, ref, part=3) == 6 * SIZE
    source.kill()
    eventually(lambda: file_memory(reader.pid) <= SIZE)
    assert reader(holds, 3)
    reader(kept.clear)
    eventually(lambda: "tensorway-values" not in Path(f"/proc/{reader.pid}/maps").read_text())
    eventually(lambda: file_memory(reader.pid) == 0)


@pytest.mark.slow
def test_an_idle_source_gives_back_what_a_killed_reader_kept(spawn):
    source, reader = spawn(), spawn()
    ref = source(put, 1)
    assert reader(keep, ref) == SIZE
    ref.release()
    tasks = Path(f"/proc/{source.pid}/task")
    eventually(lambda: all("trim" not in path.read_text() for path in tasks.glob("*/comm")))
    assert file_memory(source.pid) == SIZE
    reader.kill()
    eventually(lambda: file_memory(source.pid) == 0, timeout=60)


def test_a_forked_child_keeps_a_result_that_its_parent_has_dropped(spawn):
    def fork():
        checks, kept["go"] = os.pipe()
        if (child := os.fork()) == 0:
            os.read(checks, 1)
            right = holds(1)
            kept.clear()
            os._exit(not right)
        del kept["result"]
        return child

    def check(child):
        os.write(kept["go"], b"!")
        return os.waitpid(child, 0)[1]

    source, reader = spawn(), spawn()
    ref = source(put, 1)
    assert reader(keep, ref) == SIZE
    child = reader(fork)
    ref.release()
    source(churn)
    assert pool(source).kept == SIZE
    assert reader(check, child) == 0
    assert pool(source).kept == 0


@pytest.mark.parametrize("drops", [True, False])
def test_a_reader_that_writes_is_given_copies_from_that_source(spawn, drops):
    def write(count):
        kept["result"][:count] += 1
        if drops:
            kept.clear()

    source, other, reader = spawn(), spawn(), spawn()
    ref = source(put, 1)
    for count in (0, 100, SIZE // 4):
        assert reader(keep, ref) == SIZE
        reader(write, count)
    assert [reader(keep, ref) for _ in range(3)] == [0, 0, 0] and reader(holds, 1)
    assert reader(tw.stats).transfers[-1].fallback is None
    assert reader(keep, other(put, 2)) == SIZE


def test_values_that_pile_up_are_all_mapped_and_stay_so_through_a_trim(spawn):
    source, size = spawn(), MIB + 64
    refs = source(lambda: [put(seed, size) for seed in range(60)])
    for wanted in (range(60), range(0, 60, 7)):
        source(
            lambda gone: [ref.release() for ref in gone], [*{*refs} - {refs[at] for at in wanted}]
        )
        source(tw.trim)
        results = tw.get([refs[at] for at in wanted])
        assert tw.stats().transfers[-1].mapped == len(wanted) * size
        assert all(map(is_noise, results, wanted, [size] * 60))
        del results


def test_out_and_a_source_that_asks_for_it_always_copy(spawn):
    source, out = spawn(), np.zeros(SIZE, np.uint8)
    tw.get(source(put, 1), out=out)
    assert is_noise(out, 1, SIZE) and tw.stats().transfers[-1].mapped == 0
    assert is_noise(tw.get(source(lambda: hold(noise(2, SIZE), True, always_copy=True))), 2, SIZE)
    assert (tw.stats().transfers[-1].mapped, tw.stats().transfers[-1].fallback) == (0, None)


@pytest.mark.parametrize("part", [None, 1])
def test_readers_that_keep_results_cannot_fill_the_source(spawn, part):
    def put_three(seed):
        return tw.put([noise(seed, size) for size in (SIZE, 2 * MIB, SIZE)])

    source, readers = spawn(pool_limit="20MiB"), [spawn(), spawn(), spawn()]
    small = source(put, 0, MIB)
    for seed in range(6):
        ref = source(put_three, seed)
        assert readers[seed % 3](keep, ref, seed, part) == 18 * MIB
        ref.release()
        assert pool(source).reserved <= 20 * MIB + 4 * MIB * seed
    source(tw.trim)
    for seed in range(6):
        middle = readers[seed % 3](lambda name: kept[name] if part else kept[name][1], seed)
        assert is_noise(middle, seed, 2 * MIB)
    assert pool(source).kept == 6 * (2 if part else 18) * MIB
    for reader in readers:
        reader.kill()
    assert pool(source).kept == 0 and pool(source).reserved <= 20 * MIB
    assert is_noise(tw.get(small), 0, MIB)
    ref = source(put_three, 7)
    with pytest.raises(tw.CapacityError):
        source(put_three, 8)


def test_mapped_results_count_against_the_readers_own_limit(spawn):
    reader, ref = spawn(pool_limit="20MiB"), spawn()(put, 1)
    assert [reader(keep, ref, name) for name in "ab"] == [SIZE, SIZE]
    with pytest.raises(tw.CapacityError, match="16 MiB in use"):
        reader(keep, ref)


@pytest.mark.parametrize(
    ("copied", "lent", "mapped"),
    [([40 * MIB, 8], [], 0), ([36 * MIB, 8], [], 36 * MIB), ([30 * MIB], [32 * MIB, 34 * MIB], 0)],
)
def test_a_get_that_fits_as_a_copy_does_not_fail_for_being_mapped(spawn, copied, lent, mapped):
    def put_all(sizes, copy):
        return tw.put([noise(1, size) for size in sizes], copy=copy)

    def get(refs):
        arrays = [array for value in tw.get(refs) for array in value]
        assert all(
            is_noise(array, 1, size) for array, size in zip(arrays, copied + lent, strict=True)
        )
        return tw.stats().transfers[-1].mapped

    source, reader = spawn(), spawn(pool_limit="100MiB")
    # This leaves an arena of 64 MiB that cannot be dropped, with a gap of 62.
    reader(keep, source(put_all, [62 * MIB, 2 * MIB], False), part=1)
    assert reader(get, [source(put_all, copied, True), source(put_all, lent, False)]) == mapped


def test_idle_memory_makes_way_for_a_mapped_result(spawn):
    source, reader = spawn(), spawn(pool_limit="20MiB")
    reader(keep, source(lambda: tw.put(noise(1, 2 * SIZE), copy=False)))
    reader(kept.clear)
    assert reader(keep, source(put, 1)) == SIZE
    assert pool(reader).reserved + SIZE <= 20 * MIB


@pytest.mark.parametrize("part", [0, slice(2, 50)], ids=["a large one", "some small ones"])
def test_keeping_parts_of_values_does_not_end_the_mapping_of_large_tensors(spawn, part):
    sizes, reader = [2 * MIB] * 2 + [32 << 10] * 128, spawn()
    ref = spawn()(lambda: tw.put([noise(*each) for each in enumerate(sizes)]))
    mapped = [reader(keep, ref, name, part) for name in range(4)]
    assert mapped == [8 * MIB] * 2 + [(4 if part else 8) * MIB] * 2


def test_a_passing_lack_of_descriptors_does_not_make_a_reader_a_writer(spawn):
    def drop():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        kept.clear()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    reader, ref = spawn(), spawn()(put, 1)
    assert reader(keep, ref) == SIZE
    reader(drop)
    assert reader(keep, ref) == SIZE


def test_one_small_tensor_kept_of_each_value_does_not_hold_them_all(spawn):
    source, reader, size = spawn(), spawn(), 32 << 10
    for seed in range(12):
        ref = source(lambda seed: tw.put([noise(seed + at, size) for at in range(256)]), seed)
        reader(keep, ref, seed, 100)
        ref.release()
    assert all(reader(holds, seed + 100, seed, size) for seed in range(12))
    assert 0 < pool(source).kept <= 2 * SIZE


@pytest.mark.parametrize("side", ["source", "reader"])
def test_without_huge_pages_a_get_copies_and_says_why(spawn, side):
    def turn_off():
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0

    source, reader = spawn(), spawn()
    (source if side == "source" else reader)(turn_off)
    assert reader(keep, source(put, 1)) == 0 and reader(holds, 1)
    assert "huge pages" in reader(tw.stats).transfers[-1].fallback


def test_a_reader_with_few_descriptors_copies_what_it_cannot_map(spawn):
    source, reader = spawn(), spawn()
    reader(resource.setrlimit, resource.RLIMIT_NOFILE, (48, 48))
    refs = [source(put, seed) for seed in range(24)]
    mapped = [reader(keep, ref, seed) for seed, ref in enumerate(refs)]
    assert set(mapped) == {SIZE, 0} and all(reader(holds, seed, seed) for seed in range(24))
    assert "ulimit -n" in reader(tw.stats).transfers[-1].fallback


@pytest.mark.slow
def test_results_take_at_most_a_quarter_of_the_mappings_that_a_process_may_have(spawn):
    most = int(Path("/proc/sys/vm/max_map_count").read_text()) // 4
    if most > 20_000:
        pytest.skip("this host allows too many mappings to use up")

    def run(ref):
        results = [tw.get(ref) for _ in range(most + 2)]
        assert is_noise(results[0], 1, MIB) and is_noise(results[-1], 1, MIB)
        return tw.stats()

    stats = spawn(pool_limit="1TiB")(run, spawn()(put, 1, MIB))
    assert stats.pool.mapped == most * MIB and "max_map_count" in stats.transfers[-1].fallback


@pytest.mark.parametrize("copy", [True, False])
def test_a_mapped_result_can_be_put_or_lent_again(spawn, peer, copy):
    def pass_on():
        kept["result"][:8] = 0
        return tw.put(kept.pop("result"), copy=copy)

    source, middle = spawn(), spawn()
    ref = source(put, 1)
    assert middle(keep, ref) == SIZE
    again = middle(pass_on)
    ref.release()
    source(churn)
    expected = noise(1, SIZE)
    expected[:8] = 0
    assert np.array_equal(peer(tw.get, again), expected)
    assert np.array_equal(peer(tw.get, again, relay=True), expected)


def test_a_mapped_result_can_be_the_out_of_another_get(spawn, peer):
    ref = spawn()(put, 1)
    result = tw.get(ref)
    assert tw.stats().transfers[-1].mapped == SIZE
    tw.get(peer(put, 2), out=result)
    assert is_noise(result, 2, SIZE) and is_noise(tw.get(ref), 1, SIZE)


def test_mapped_results_can_be_reduced_in_place(spawn):
    def run(ref, rank):
        assert keep(ref) == SIZE
        with tw.Group(rank, 2, address) as group:
            group.allreduce(kept["result"])
        return np.array_equal(kept["result"], 2 * noise(1, SIZE))

    address = free_address()
    ref, ranks = spawn()(put, 1), [spawn(), spawn()]
    for rank, process in enumerate(ranks):
        process.start(run, ref, rank)
    assert [process.result() for process in ranks] == [True, True]
    assert is_noise(tw.get(ref), 1, SIZE)


@pytest.mark.slow
def test_a_mapped_tensor_can_be_shared_through_torch_multiprocessing(spawn):
    def run():
        import torch
        import torch.multiprocessing

        def child():
            pipe.recv().add_(1)

        (pipe, ours), context = multiprocessing.Pipe(), multiprocessing.get_context("fork")
        torch.set_num_threads(1)
        (process := context.Process(target=child)).start()
        with tw.put(torch.from_numpy(noise(1, SIZE))) as ref:
            assert keep(ref) == SIZE
            ours.send(kept["result"])
            process.join()
            assert np.array_equal(kept["result"], noise(1, SIZE) + 1)
            return is_noise(tw.get(ref).numpy(), 1, SIZE)

    assert spawn()(run)
