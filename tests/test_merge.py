"""Shards in, any shards out."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from processes import Process, kept
from ranks import free_address, outcome
from samples import endless, landing_for_endless

import tensorway as tw

SHAPE = (1001, 403)


def whole(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).random(shape, np.float32)


def boxes(*grid, shape=SHAPE):
    """The slices of each cell of a grid, as uneven as torch.chunk makes them."""
    steps = [-(-size // count) for size, count in zip(shape, grid, strict=True)]
    for cell in itertools.product(*map(range, grid)):
        sides = zip(cell, steps, shape, strict=True)
        yield tuple(
            slice(min(at * step, size), min((at + 1) * step, size)) for at, step, size in sides
        )


def shard(array, box, shape=SHAPE):
    return tw.Shard(array, [side.start for side in box], shape)


@pytest.fixture(scope="module")
def sources():
    started = [Process(transports=path) for path in ("shm", "tcp", "shm", "tcp")]
    yield started
    for process in started:
        process.close()


def put_box(box, rank, **options):
    rows = whole()[box]
    value = {
        "w": shard(np.asfortranarray(rows) if rank % 3 else rows, box),
        "bias": whole(1, 403),
        f"expert {rank}": [whole(rank, 5)],
        "step": 7,
    }
    return tw.put(value, copy=rank < 2, **options)


def put_grid(sources, *grid, **options):
    cells = zip(sources, itertools.cycle(list(boxes(*grid))))
    return [source(put_box, box, rank, **options) for rank, (source, box) in enumerate(cells)]


def moved(before):
    return [t for t in tw.stats().transfers if t not in before and t.nbytes]


@pytest.mark.parametrize("put", [(4, 1), (1, 4), (2, 2), (2, 1), (1, 3)])
def test_any_layout_is_read_in_any_other_and_each_byte_moves_once(sources, put):
    with tw.merge(put_grid(sources, *put)) as merged:
        for box in [*boxes(3, 1), *boxes(1, 3), *boxes(2, 2)]:
            out, before = np.zeros_like(whole()[box]), tw.stats().transfers
            tw.get(merged["w"], out=shard(out, box))
            assert np.array_equal(out, whole()[box])
            assert sum(transfer.nbytes for transfer in moved(before)) == out.nbytes
        assert np.array_equal(tw.get(merged["w"][5:900:7, 100]), whole()[5:900:7, 100])
        assert np.array_equal(tw.get(merged["w"], dtype="float16"), whole().astype(np.float16))


def test_a_merged_value_has_the_keys_of_all_and_travels_as_any_ref(sources, spawn):
    with tw.merge(put_grid(sources, 2, 2)) as merged:
        assert merged.keys() == [
            "w",
            "bias",
            "expert 0",
            "step",
            *(f"expert {n}" for n in (1, 2, 3)),
        ]
        assert (merged["w"].shape, merged["w"].dtype) == (SHAPE, np.float32)
        assert merged.nbytes == 4 * (1001 * 403 + 403 + 4 * 5)
        assert tw.Ref.from_token(merged.to_token()) == pickle.loads(pickle.dumps(merged)) == merged
        value = spawn()(tw.get, merged)
    assert np.array_equal(value["w"], whole()) and np.array_equal(value["bias"], whole(1, 403))
    assert np.array_equal(value["expert 3"][0], whole(3, 5)) and value["step"] == 7
    with pytest.raises(tw.ReleasedError):
        tw.get(merged["expert 3"])


def test_load_is_spread_over_replicas(sources):
    def put():
        return tw.put({number: whole(number, 1 << 16) for number in range(16)})

    with tw.merge([source(put) for source in sources]) as merged:
        before = tw.stats().transfers
        value = tw.get(merged)
    assert [transfer.nbytes for transfer in moved(before)] == [4 << 18] * 4
    assert all(np.array_equal(value[number], whole(number, 1 << 16)) for number in range(16))


def test_one_large_tensor_is_spread_over_its_replicas_too(sources):
    shape = 4100, 1100
    with tw.merge([source(lambda: tw.put(whole(0, shape))) for source in sources]) as merged:
        out, before = np.zeros(shape, np.float32, "F")[::-1], tw.stats().transfers
        tw.get(merged, out=out)
    assert [transfer.nbytes for transfer in moved(before)] == [out.nbytes // 4] * 4
    assert np.array_equal(out, whole(0, shape))


def test_tensors_of_one_shape_may_be_cut_and_held_differently(sources):
    def put(rank):
        cells = {"rows": (2, 1), "turned": (2, 1), "columns": (1, 2), "again": (2, 1)}
        value = {}
        for seed, (name, grid) in enumerate(cells.items()):
            box = list(boxes(*grid))[rank ^ (name == "again")]
            value[name] = shard(whole(seed)[box].copy("F" if name == "turned" else "C"), box)
        return tw.put(value)

    with tw.merge([sources[rank](put, rank) for rank in range(2)]) as merged:
        for seed, got in enumerate(tw.get(merged).values()):
            assert np.array_equal(got, whole(seed))


def test_the_parts_in_a_pickle_share_one_merged_ref(sources):
    with tw.merge(put_grid(sources, 2, 2)) as merged:
        parts = [merged["w"][row] for row in range(100)]
        pickled = pickle.dumps(parts)
        assert len(pickled) < len(pickle.dumps(merged)) + 30 * len(parts)
        assert np.array_equal(tw.get(pickle.loads(pickled)), whole()[:100])


def test_a_reader_is_counted_once_by_every_source_even_one_that_it_did_not_read(sources):
    refs = put_grid(sources, 4, 1, readers=2)
    merged = tw.merge(refs)
    tw.get([merged["w"][:3], merged["w"][-3:]], done=True)
    for ref in refs:
        with pytest.raises(tw.DeadlineError, match="1 of 2 readers"):
            ref.wait(0)
    merged.done()
    merged.wait(0)


def test_shards_that_do_not_fit_together_are_refused_by_key():
    def rows(start, stop, dtype=np.float32, columns=4):
        return tw.Shard(np.zeros((stop - start, columns), dtype), (start, 0), (10, columns))

    first = dict.fromkeys(["fine", "gap", "overlap", "dtype", "shape", "alone"])
    second = {"fine": rows(5, 10), "gap": rows(6, 10), "overlap": rows(4, 10)}
    second |= {"dtype": rows(5, 10, np.float64), "shape": rows(5, 10, columns=5)}
    with (
        tw.put({key: rows(0, 5) for key in first}) as a,
        tw.put(second) as b,
        tw.put({"fine": torch.eye(3).to_sparse()}) as sparse,
        tw.put([rows(0, 5)]) as listed,
    ):
        with pytest.raises(tw.MismatchError) as caught:
            tw.merge([a, b])
        assert str(caught.value).removeprefix("cannot merge: ").split("; ") == [
            "value['gap'] has a gap: its shards hold 36 of the 40 elements of [10, 4]",
            "value['overlap'] has shards that overlap with different extents: "
            "[0:5, 0:4] in refs[0] and [4:10, 0:4] in refs[1]",
            "value['dtype'] is float32 in refs[0] and float64 in refs[1]",
            "value['shape'] has the global shape [10, 4] in refs[0] and [10, 5] in refs[1]",
            "value['alone'] has a gap: its shards hold 20 of the 40 elements of [10, 4]",
        ]
        for refs, message in [
            ([], "one or more"),
            ([a, a], "different refs"),
            ([a["fine"]], "just as put returned"),
            ([sparse], "not dense"),
            ([a, listed], r"value \(dict and list\)"),
        ]:
            with pytest.raises(tw.MismatchError, match=message):
                tw.merge(refs)
    with pytest.raises(
        tw.MismatchError, match=r"\[5, 4\] at \[6, 0\] does not lie within \[10, 4\]"
    ):
        tw.Shard(np.zeros((5, 4)), (6, 0), (10, 4))


def test_missing_and_extra_keys_are_listed_before_any_byte_is_written(sources):
    out = {"w": np.zeros(SHAPE, np.float32), "extra": np.zeros(1), "expert 0": [np.zeros(5)]}
    with tw.merge(put_grid(sources[:2], 2, 1)) as merged, pytest.raises(tw.MismatchError) as caught:
        tw.get(merged, out=out)
    for problem in (
        "['extra'] has no",
        "['bias'] is missing",
        "['expert 1'][0] is missing",
        "float64",
    ):
        assert problem in str(caught.value)
    assert not out["w"].any() and not caught.value.out_touched


def test_a_shard_that_was_not_merged_is_its_local_tensor():
    box = next(itertools.islice(boxes(2, 2), 3, None))
    with put_box(box, 0) as ref:
        assert np.array_equal(tw.get(ref)["w"], whole()[box])
        out = tw.Shard(np.zeros((2, 2), np.float32), (600, 300), SHAPE)
        assert np.array_equal(tw.get(ref["w"], out=out).tensor, whole()[600:602, 300:302])
        for offset in (500, 300), (0, 0):
            with pytest.raises(tw.MismatchError, match="outside the one shard"):
                tw.get(ref["w"], out=tw.Shard(out.tensor, offset, SHAPE))


def test_the_death_of_a_trainer_says_whether_out_was_touched(spawn):
    trainers, reader, size = [spawn(), spawn()], spawn(), endless().size

    def put(rank):
        return tw.put(tw.Shard(endless()[: size // 2], [rank * size // 2], [size]), copy=False)

    merged = tw.merge([trainer(put, rank) for rank, trainer in enumerate(trainers)])

    def kill_in_mid_read():
        import os
        import threading

        from processes import eventually

        out = landing_for_endless()
        kill = lambda: eventually(lambda: out[0] or out[size // 2]) and os.kill(pid, 9)  # noqa: E731
        threading.Thread(target=kill).start()
        tw.get(merged, out=out)

    pid = trainers[1].pid
    with pytest.raises(tw.PeerLostError, match=f"pid {pid}.*partly written") as caught:
        reader(kill_in_mid_read)
    assert caught.value.out_touched
    with pytest.raises(tw.PeerLostError, match=f"pid {pid}.*untouched") as caught:
        tw.get(merged, out=landing_for_endless())
    assert not caught.value.out_touched


def _dtensors(seed):
    """One tensor in many layouts on four ranks, by name."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    if "meshes" not in kept:
        kept["meshes"] = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    line, square = kept["meshes"]
    layouts = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (square, [Replicate(), Shard(0)]),
        (square, [Shard(1), Shard(0)]),
        (square, [Shard(0), Shard(0)]),
        (square, [_StridedShard(0, split_factor=2), Shard(0)]),
        (square, [Replicate(), Replicate()]),
    ]
    layouts = layouts[seed:] + layouts[:seed]
    return {
        f"{index} {shape}": distribute_tensor(
            torch.tensor(whole(seed, shape)), *layout, src_data_rank=None
        )
        for index, layout in enumerate(layouts)
        for shape in [(64, 48), (101, 7), (2, 3)]
    }


def test_dtensors_in_any_layout_land_in_dtensors_of_any_other(spawn):
    ranks, address = [spawn() for _ in range(4)], free_address()

    def start(rank):
        torch.distributed.init_process_group(
            "tensorway", f"tcp://{address}", rank=rank, world_size=4
        )
        value = _dtensors(0)
        ref = tw.put(value | {"tied": value["0 (2, 3)"]}, copy=False)
        for tensor in value.values():
            tensor.to_local().untyped_storage().resize_(0)  # As FSDP does.
        return ref

    def check(merged):
        from torch.distributed.tensor import DTensor, Partial

        for seed in range(1, 7):
            out = _dtensors(seed)
            tw.get([merged[name] for name in out], out=list(out.values()))
            for name, tensor in out.items():
                assert np.array_equal(tensor.full_tensor(), whole(0, tensor.shape)), (seed, name)
        partial = DTensor.from_local(torch.ones(2), kept["meshes"][0], [Partial()])
        with pytest.raises(TypeError, match=r"value\['grad'\], a DTensor, which is a partial sum"):
            tw.put({"grad": partial})

    for number, rank in enumerate(ranks):
        rank.start(start, number)
    merged = tw.merge([rank.result() for rank in ranks])
    value = tw.get(merged)
    assert all(np.array_equal(tensor, whole(0, tensor.shape)) for tensor in value.values())
    assert value["tied"].data_ptr() == value["0 (2, 3)"].data_ptr()
    for rank in ranks:
        rank.start(check, merged)
    assert [outcome(rank) for rank in ranks] == [None] * 4


def test_a_merged_value_has_the_keys_of_every_rank_whatever_they_hold():
    halves = [tw.Shard(np.full(2, rank), (2 * rank,), (4,)) for rank in range(2)]
    refs = [tw.put({"in": {"w": half, f"seed {rank}": rank}}) for rank, half in enumerate(halves)]
    with tw.merge(refs) as merged:
        got = tw.get(merged)["in"]
    assert got.pop("w").tolist() == [0, 0, 1, 1] and got == {"seed 0": 0, "seed 1": 1}
