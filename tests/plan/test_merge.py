"""Shards in, any shards out."""

import argparse
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import Process, eventually, kept
from support.ranks import free_address, outcome
from support.samples import endless, landing_for_endless

# So that test processes need not import this module, and with it torch or Ray.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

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


def test_replicas_that_may_differ_give_every_tensor_and_every_reader_the_same_one(sources):
    def put(number):
        return tw.put({key: np.full(3 << 20, number, np.float32) for key in "abc"})

    with tw.merge([source(put, number) for number, source in enumerate(sources)]) as merged:
        assert not any(tensor.any() for tensor in tw.get(merged).values())
        assert not sources[2](lambda: tw.get(merged["b"][-9:]).any())


class Config:
    def __init__(self, lr):
        self.lr, self.limit, self.me = lr, float("nan"), self


def merge_halves(*extras, labels=(None, None)):
    halves = [tw.Shard(np.full(2, rank), (2 * rank,), (4,)) for rank in range(2)]
    with (
        tw.put({"w": halves[0], **extras[0]}, label=labels[0]) as first,
        tw.put({"w": halves[1], **extras[1]}, label=labels[1]) as second,
    ):
        return tw.get(tw.merge([first, second]))


DIFFERENT = {
    "number": (lambda n: 7 + n, r"\['x'\] is 7 in refs\[0\] and 8 in refs\[1\]"),
    "nested": (lambda n: {"rank": n, "run": {"step": n}}, r": value\['x'\]\['run'\]\['step'\] is"),
    "list": (lambda n: [1] * (n + 1), r"is \[1\] in refs\[0\] and \[1, 1\]"),
    "object": (Config, r"\['x'\] is <"),
    "namespace": (lambda n: argparse.Namespace(step=n), r"\['x'\] is Namespace"),
    "scalar tensor": (lambda n: torch.tensor(7.0 + n), r"is 7.0 in refs\[0\] and 8.0 in refs\[1\]"),
    "counters": (lambda n: [{"at": np.array([3, n])}], r"\[0\]\['at'\] is \[3, 0\] .* \[3, 1\]"),
    "tensor or number": (lambda n: n or np.ones(3), r"is 1 in refs\[1\], and a tensor"),
    "expanded or not": (lambda n: torch.ones(1 + 9999 * n).expand(10000), "not expanded in the"),
}


@pytest.mark.parametrize(("make", "message"), DIFFERENT.values(), ids=DIFFERENT)
def test_refs_whose_other_entries_differ_are_refused_by_key(make, message):
    with pytest.raises(tw.MismatchError, match=message):
        merge_halves({"x": make(0)}, {"x": make(1)})
    assert merge_halves({"x": make(0)}, {"x": make(0)})["w"].tolist() == [0, 0, 1, 1]


def test_entries_that_say_nothing_of_the_step_may_differ():
    def extras(rank):
        return {
            "rank": rank,
            "tp_rank": torch.tensor(rank),
            "args": argparse.Namespace(lr=0.1, local_rank=rank),
            "config": Config(0.1) if rank else None,
            "losses": {f"rank {rank}": 0.5 * rank},
            "running_mean": torch.full((4,), float(rank)),
            "step": torch.tensor(7),
        }

    got = merge_halves(extras(0), extras(1))
    assert (got["rank"], got["config"].lr, got["step"]) == (0, 0.1, 7)
    assert got["losses"] == {"rank 0": 0, "rank 1": 0.5} and not got["running_mean"].any()


def test_labels_may_differ_only_in_the_number_of_a_rank():
    for labels in [
        ("rank 0", "rank 1"),
        ("step 7, tp0/2", "step 7, tp1/2"),
        ("trainer-9", "trainer-10"),
        ("step 7", None),
    ]:
        assert merge_halves({}, {}, labels=labels)["w"].tolist() == [0, 0, 1, 1]
    for labels in [
        ("step 7", "step 8"),
        ("rank 0 step 7", "rank 1 step 8"),
        ("v1", "v2"),
        ("policy", "reference"),
    ]:
        with pytest.raises(tw.MismatchError, match=f"{labels[0]}' in .* '{labels[1]}' in"):
            merge_halves({}, {}, labels=labels)


def test_pipeline_stages_may_have_names_of_their_own_but_not_steps():
    with (
        tw.put({"a": np.ones(2)}, label="encoder, step 7") as encoder,
        tw.put({"b": np.ones(2)}, label="decoder, step 7") as decoder,
        tw.put({"b": np.ones(2)}, label="decoder, step 8") as later,
    ):
        assert tw.merge([encoder, decoder]).keys() == ["a", "b"]
        with pytest.raises(tw.MismatchError, match="step 8"):
            tw.merge([encoder, later])


def put_copy(rank, **options):
    """Ranks 0 and 1 hold the halves of one copy, and ranks 2 and 3 those of another."""
    copy, half = divmod(rank, 2)
    rows = tw.Shard(np.full((2, 3), copy), (2 * half, 0), (4, 3))
    return tw.put({"w": rows, "in": {"bias": np.full(3, copy, "f4")}, "step": 7}, **options)


def test_a_get_turns_to_one_other_replica_when_ranks_die(spawn):
    ranks = [spawn(transports=path) for path in ("shm", "tcp", "tcp", "shm")]
    refs = [rank(put_copy, number, readers=2) for number, rank in enumerate(ranks)]
    token = tw.merge(refs).to_token()
    ranks[0].kill()
    assert tw.Ref.from_token(token).keys() == ["w", "in", "step"]
    got = tw.get(tw.Ref.from_token(token), done=True)
    assert got["w"].all() and got["in"]["bias"].all() and got["step"] == 7
    with pytest.raises(tw.DeadlineError, match="1 of 2 readers"):
        refs[3].wait(0)
    ranks[2].kill()
    merged = tw.Ref.from_token(token)
    assert merged["w"].shape == (4, 3) and tw.get(merged["w"][2:]).shape == (2, 3)
    with pytest.raises(tw.PeerLostError, match=f"pid ({ranks[0].pid}|{ranks[2].pid})"):
        tw.get(merged)
    merged.release()
    merged.wait(0)


def test_a_dead_rank_with_keys_of_its_own_fails_only_the_gets_that_need_those(spawn):
    ranks = [spawn(), spawn()]
    refs = [rank(put_box, np.s_[0:1001, 0:403], number) for number, rank in enumerate(ranks)]
    merged = tw.merge(refs)
    ranks[0].kill()
    assert merged["w"].shape == SHAPE and np.array_equal(tw.get(merged["w"]), whole())
    assert np.array_equal(tw.get(merged["expert 1"][0]), whole(1, 5))
    for needs in merged.keys, lambda: tw.get(merged), lambda: tw.get(merged["expert 0"][0]):
        with pytest.raises(tw.PeerLostError, match=f"pid {ranks[0].pid}"):
            needs()


def test_a_get_passes_over_a_replica_that_is_frozen_or_unreachable(spawn):
    frozen, unreachable, well = spawn(), spawn(transports="tcp"), spawn()
    merged = tw.merge([rank(tw.put, np.arange(5.0)) for rank in (unreachable, frozen, well)])
    frozen.freeze()
    got = spawn(transports="shm")(tw.get, merged, timeout=20)
    assert got.tolist() == [0, 1, 2, 3, 4]


def test_a_get_starts_again_when_its_replica_dies_in_mid_read(spawn):
    size, first = 1 << 29, spawn()
    with tw.put(np.zeros(size, np.uint8), copy=False) as zeros:
        merged = tw.merge([first(lambda: tw.put(endless()[:size], copy=False)), zeros])
        out = np.zeros(size, np.uint8)
        with ThreadPoolExecutor() as pool:
            getting = pool.submit(tw.get, merged, out=out)
            eventually(lambda: out[0])
            first.kill()
            getting.result()
    assert not out.any()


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


def test_a_shard_that_was_not_merged_is_never_taken_for_the_whole():
    box = next(itertools.islice(boxes(2, 2), 3, None))
    local, message = (
        whole()[box],
        r"outside the one shard .* \[501:1001, 202:403\] of \[1001, 403\]",
    )
    with put_box(box, 0) as ref:
        assert (ref["w"].shape, ref["w"].nbytes) == (SHAPE, local.nbytes)
        for part, options in [
            (ref, {}),
            (ref, {"dtype": "float16"}),
            (ref["w"], {}),
            (ref["w"][0], {}),
            (ref["w"][500:, 202:], {}),
            (ref["w"], {"out": np.zeros_like(local)}),
            (ref["w"], {"out": np.zeros(SHAPE, np.float32)}),
            (ref["w"], {"out": tw.Shard(np.zeros_like(local), (0, 0), SHAPE)}),
        ]:
            with pytest.raises(tw.MismatchError, match=message):
                tw.get(part, **options)
        assert np.array_equal(tw.get(ref["bias"]), whole(1, 403))
        assert np.array_equal(tw.get(ref["w"][box]), local)
        assert np.array_equal(tw.get(ref["w"][-1, 300::7]), whole()[-1, 300::7])
        for within in box, np.s_[600:602, 300:302]:
            out = shard(np.zeros_like(whole()[within]), within)
            assert np.array_equal(tw.get(ref["w"], out=out).tensor, whole()[within])
    with tw.put(tw.Shard(np.ones(3), (0,), (3,))) as covering:
        assert tw.get(covering).tolist() == [1, 1, 1]


def test_a_store_gives_back_a_shard_as_a_shard():
    rows = tw.Shard(torch.ones(2, 3), (2, 0), (4, 3))
    with tw.Store("1MiB") as store:
        store.put({"alone": rows, "within": {"w": rows, "tied": rows}})
        alone, within = store.get(["alone", "within"])
        for got in alone, *within.values():
            assert (got.offset, got.global_shape) == ((2, 0), (4, 3)) and got.tensor.all()
        out = tw.Shard(torch.zeros(3, 2).t(), (2, 0), (4, 3))
        for wrong in out.tensor, tw.Shard(out.tensor, (0, 0), (4, 3)):
            with pytest.raises(tw.MismatchError, match="outside the one shard"):
                store.get("alone", out=wrong)
        with pytest.raises(tw.MismatchError, match="not a plain tensor"):
            store.get(["alone"], batch="dense")
        assert not out.tensor.any() and store.get("alone", out=out).tensor.all()


def test_a_stream_lands_a_shard_only_in_a_shard():
    rows = tw.Shard(np.ones((2, 3)), (2, 0), (4, 3))
    out = tw.Shard(np.zeros((2, 3)), (2, 0), (4, 3))
    with ThreadPoolExecutor() as pool:
        for read in lambda it: list(it.items()), lambda it: it.receive({"w": out.tensor}):
            stream = tw.Stream()
            pool.submit(stream.send, {"w": rows}, timeout=1)
            with pytest.raises(tw.MismatchError, match="outside the one shard"):
                read(pickle.loads(pickle.dumps(stream)))
        stream = tw.Stream()
        pool.submit(stream.send, {"w": rows})
        pickle.loads(pickle.dumps(stream)).receive({"w": out})
    assert out.tensor.all()


def test_the_death_of_a_trainer_says_whether_out_was_touched(spawn):
    trainers, reader, size = [spawn(), spawn()], spawn(), endless().size

    def put(rank):
        return tw.put(tw.Shard(endless()[: size // 2], [rank * size // 2], [size]), copy=False)

    merged = tw.merge([trainer(put, rank) for rank, trainer in enumerate(trainers)])

    def kill_in_mid_read():
        import os
        import threading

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
        # In these two, a rank's local tensor is several boxes of the whole.
        (line, [_StridedShard(0, split_factor=3)]),
        (square, [_StridedShard(1, split_factor=2), _StridedShard(0, split_factor=2)]),
    ]
    if torch.__version__ < "2.16":  # torch 2.11 cannot make the last two.
        del layouts[-2:]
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
        import tensorway.torch  # noqa: F401  From torch 2.14, this is not needed.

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

        for seed in range(1, 9):
            out = _dtensors(seed)
            tw.get([merged[name] for name in out], out=list(out.values()))
            for name, tensor in out.items():
                assert np.array_equal(tensor.full_tensor(), whole(0, tensor.shape)), (seed, name)
        mine, out = _dtensors(0), _dtensors(0)
        for tensor in out.values():
            tensor.to_local().zero_()
        with tw.put(mine) as ref:
            tw.get(ref, out=out)
            with pytest.raises(tw.MismatchError, match="outside the one shard"):
                tw.get(ref)
        assert all(torch.equal(out[name].to_local(), mine[name].to_local()) for name in mine)
        if (name := "7 (64, 48)") in mine:  # A rank's shard of it is several boxes.
            with tw.Store("16MiB") as store:
                store.put({"w": mine[name]})
                with pytest.raises(tw.MismatchError, match="is a strided shard"):
                    store.get("w")
                out[name].to_local().zero_()
                store.get("w", out=out[name])
            assert torch.equal(out[name].to_local(), mine[name].to_local())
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

    def replicate():
        from torch.distributed.tensor import DTensor, Replicate

        large = torch.tensor(whole(0, (4100, 1100)))
        return tw.put(DTensor.from_local(large, kept["meshes"][1], [Replicate()] * 2))

    refs, out = [rank(replicate) for rank in ranks], torch.zeros(1100, 4100).t()
    for replicas, readers in (refs, 4), ([*refs, ranks[0](replicate)], 1):
        before = tw.stats().transfers
        tw.get(tw.merge(replicas), out=out.zero_())
        assert [transfer.nbytes for transfer in moved(before)] == [out.nbytes // readers] * readers
        assert np.array_equal(out, whole(0, out.shape))


def test_a_merged_value_has_the_keys_of_every_rank_whatever_they_hold():
    halves = [tw.Shard(np.full(2, rank), (2 * rank,), (4,)) for rank in range(2)]
    refs = [tw.put({"in": {"w": half, f"seed {rank}": rank}}) for rank, half in enumerate(halves)]
    with tw.merge(refs) as merged:
        got = tw.get(merged)["in"]
    assert got.pop("w").tolist() == [0, 0, 1, 1] and got == {"seed 0": 0, "seed 1": 1}
