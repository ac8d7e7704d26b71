"""Moving only what has changed, and the right bytes whatever the base or ``out`` was."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import Process, eventually, kept
from support.samples import MIB, noise
from support.transfers import run, sent, since

SHAPE = (700, 600)
BLOCK = 128 << 10


def weights(version, dtype=torch.bfloat16, share=0.01):
    """Each version changes that share of the elements of the one before."""
    chance = torch.Generator().manual_seed(0)
    tensor = torch.randn(SHAPE, generator=chance).to(dtype)
    for _ in range(version):
        changed = torch.rand(SHAPE, generator=chance) < share
        tensor = torch.where(changed, torch.randn(SHAPE, generator=chance).to(dtype), tensor)
    return tensor


def same(a, b):
    a, b = (each.contiguous().flatten().view(torch.uint8) for each in (a, b))
    return torch.equal(a, b)


def last():
    return tw.stats().transfers[-1]


def share_moved():
    transfer = last()
    return transfer.nbytes / (transfer.nbytes + transfer.saved)


@pytest.fixture(scope="module")
def far():
    """A source that is reached over TCP."""
    yield (process := Process(transports="tcp"))
    process.close()


def put_after(old, new, **options):
    """The base is released at once, as the delta no longer needs it."""
    with tw.put(old, dtype=options.get("dtype")) as base:
        return tw.put(new, base=base, **options)


def model(version):
    w = weights(version)
    return {
        "mask": torch.ones(3, dtype=torch.bool),  # Whatever follows it starts at an odd byte.
        "w": w,
        "tied": w,
        "turned": weights(version, torch.float32).T,
        "fp8": weights(version).to(torch.float8_e4m3fn).flatten()[:-1].clone(),
        "empty": w[:0],
        "frozen": weights(0, torch.float64),
        "step": torch.tensor(version),
        "note": f"step {version}",
    }


@pytest.mark.parametrize("copy", [True, False])
def test_only_the_changed_elements_move(far, copy):
    out, expected = model(0), model(1)
    with far(lambda: put_after(model(0), model(1), copy=copy)) as ref:
        assert tw.get(ref, out=out, delta=True)["note"] == expected.pop("note")
        assert all(same(out[key], expected[key]) for key in expected)
        assert share_moved() < 0.015 and "out did not hold the base" not in last().whole
        tw.get(ref, out=out, delta=True)  # A patch does no harm to what has had it already.
        assert all(same(out[key], expected[key]) for key in expected) and share_moved() < 0.015
        assert same(tw.get(ref, delta=True)["w"], expected["w"]) and not last().saved


def test_nans_and_signed_zeros_are_bits_like_any_others(far):
    old = weights(0).view(torch.int16)
    old[0, :4] = torch.tensor([0, -0x8000, 0x7FC0, 0x7FC1])
    new = old.clone()
    new[0, :3] = torch.tensor([-0x8000, 0, 0x7FC1])
    out = old.view(torch.bfloat16).clone()
    with far(put_after, out, new.view(torch.bfloat16)) as ref:
        tw.get(ref, out=out, delta=True)
    assert same(out, new) and last().nbytes == 3 * 4 + 16 * -(-out.nbytes // BLOCK)


def test_a_stale_out_costs_only_the_blocks_that_differ(far):
    with far(put_after, weights(1), weights(2)) as ref:
        out = weights(1)
        unchanged = (out == weights(2)).flatten().nonzero()[0]
        out.view(torch.int16).flatten()[unchanged] ^= 1
        tw.get(ref, out=out, delta=True)
        assert same(out, weights(2)) and last().whole == {"out did not hold the base": BLOCK}
        for out in weights(0), weights(3), weights(0) * 0:
            tw.get(ref, out=out, delta=True)
            assert same(out, weights(2)) and last().nbytes < 1.03 * out.nbytes
            assert last().whole == {"out did not hold the base": out.nbytes}


def put_on_bad_base(kind, foreign):
    old, new = {"a": weights(0), "b": -weights(0)}, {"a": weights(1), "b": -weights(1)}
    if kind == "written":  # The usual mistake: the base is lent, and is the live weights.
        base = tw.put(old, copy=False)
        for key in old:
            old[key].copy_(new[key])
        return tw.put(old, base=base)
    values = {
        "reordered": {"b": old["b"], "a": old["a"]},
        "shorter": {"a": old["a"][1:]},
        "later": {"a": weights(2), "b": -weights(2)},
    }
    base = foreign if kind == "foreign" else tw.put(values.get(kind, old))
    if kind == "released":
        base.release()
    return tw.put(new, base=base)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("written", "the value has no base"),
        ("released", "the value has no base"),
        ("foreign", "the value has no base"),
        ("shorter", "the value has no base"),
        ("reordered", "too much has changed"),
        ("later", "out did not hold the base"),
    ],
)
def test_a_wrong_base_costs_time_and_never_a_byte(far, kind, why):
    out = {"a": weights(0), "b": -weights(0)}
    with tw.put(out) as foreign, far(put_on_bad_base, kind, foreign) as ref:
        tw.get(ref, out=out, delta=True)
    assert same(out["a"], weights(1)) and same(out["b"], -weights(1))
    assert last().whole == {why: 2 * out["a"].nbytes}


def test_a_delta_is_skipped_where_everything_moves_faster(far, spawn):
    near, old, dense = spawn(), weights(0), weights(1, share=0.4)
    for ref, new, why in [
        (put_after(old, weights(1)), weights(1), "the source is on this host"),
        (near(put_after, old, weights(1)), weights(1), "the source is on this host"),
        (far(put_after, old, dense), dense, "too much has changed"),
    ]:
        with ref:
            assert same(tw.get(ref, out=old.clone(), delta=True), new)
        assert (last().nbytes, last().whole) == (old.nbytes, {why: old.nbytes})
    with pytest.raises(TypeError, match="base must be a Ref"):
        tw.put(old, base=old)


def test_a_small_value_moves_whole(far):
    old, new = weights(0)[:2].clone(), weights(1)[:2].clone()
    with far(put_after, old, new) as ref:
        assert same(tw.get(ref, out=old, delta=True), new)
    assert last().whole == {"the value is small": new.nbytes}


PARTS = [
    lambda it: it[100:600],
    lambda it: it[:, 150:451],
    lambda it: it[3::2, 1::3],
    lambda it: it.transpose(0, 1),
    lambda it: it.reshape(7, 2, 50, 600).transpose(1, 2).reshape(-1, 600),
    lambda it: it[[*range(600, 700), *range(100)]],
]
FLOATS = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("has", [*FLOATS, torch.float8_e5m2], ids=str)
def test_parts_casts_and_strided_targets_move_only_what_has_changed(far, has):
    def both():  # Plain pickle cannot take FP8 to the source.
        return [weights(version, torch.float32).to(has) for version in (0, 1)]

    old, new = both()
    with far(lambda: put_after(*both())) as ref:
        for wanted in FLOATS if has in FLOATS else [has]:
            dtype = wanted if has in FLOATS else None
            for part in PARTS:
                packed = part(old).to(wanted).contiguous()
                gaps = torch.zeros(len(packed), packed.shape[1] + 5).to(wanted)
                gaps[:, :-5] = packed
                for out in packed.clone(), gaps[:, :-5], packed.T.contiguous().T:
                    tw.get(part(ref), out=out, dtype=dtype, delta=True)
                    assert same(out, part(new).to(wanted))
                    assert not last().whole and share_moved() < (0.03 if dtype else 0.2)
                assert not gaps[:, -5:].float().any()


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_master_weights_that_all_change_are_a_small_delta_once_rounded(far, dtype):
    old = weights(0, torch.float32)
    new = old * (1 + 3e-6)
    for at_put in dtype, None:
        with far(put_after, old, new, dtype=at_put) as ref:
            out = tw.get(ref, out=old.to(dtype), dtype=dtype, delta=True)
            assert same(out, new.to(dtype)) and share_moved() < 0.02
            if at_put is None:
                assert same(tw.get(ref, out=old.clone(), delta=True), new)
                assert last().whole == {"too much has changed": new.nbytes}


def put_rows(version, rows, base):
    shard = tw.Shard(weights(version)[rows], (rows.start, 0), SHAPE)
    return tw.put({"w": shard}, base=base)


def test_shards_of_any_layout_take_a_delta_from_each_rank(far, spawn):
    ranks = {far: slice(0, 333), spawn(transports="tcp"): slice(333, 700)}
    out, merged = torch.zeros(700, 201, dtype=torch.bfloat16), None
    for version in range(3):
        # Each rank finds its own shard in the merged base.
        base, refs = merged, [rank(put_rows, version, rows, merged) for rank, rows in ranks.items()]
        merged = tw.merge(refs)
        tw.get(merged, out={"w": tw.Shard(out, (0, 399), SHAPE)}, delta=True)
        assert same(out, weights(version)[:, 399:])
        if base is not None:
            assert all(0 < each.nbytes < 0.03 * each.saved for each in tw.stats().transfers[-2:])
            base.release()
    merged.release()


def test_any_mix_of_odd_sizes_and_changes_arrives_exactly(far):
    chance = random.Random(0)
    sizes = [chance.choice([0, 1, 7, 129, 4097, 30_001, BLOCK + 1]) for _ in range(60)]
    old = [noise(seed, size) for seed, size in enumerate(sizes)]
    new = [array.copy() for array in old]
    for array in filter(len, new):
        count = chance.choice([0, 1, len(array) // 50, len(array)])
        array[[0, -1, *(chance.randrange(len(array)) for _ in range(count))][-count or 9**9 :]] ^= 1
    with far(put_after, old, new) as ref:
        for skip in 0, 1:
            out = [array[skip:].copy() for array in old]
            tw.get([part[skip:] for _, part in ref.items()], out=out, delta=True)
            assert all(np.array_equal(a, b[skip:]) for a, b in zip(out, new, strict=True))
            assert set(last().whole) == {"too much has changed"} and last().saved


def start_training():
    torch.manual_seed(0)
    kept["model"] = torch.nn.Sequential(
        torch.nn.Embedding(500, 128), torch.nn.Linear(128, 128), torch.nn.Linear(128, 500)
    )
    kept["model"][2].weight = kept["model"][0].weight
    kept["optimizer"] = torch.optim.AdamW(kept["model"].parameters(), lr=1e-6)
    kept["versions"] = tw.Versions(delta=True)
    return kept["versions"]


def train():
    tokens = torch.randint(500, (2, 32))
    kept["optimizer"].zero_grad()
    torch.nn.functional.cross_entropy(kept["model"](tokens[0]), tokens[1]).backward()
    kept["optimizer"].step()
    kept["versions"].publish(state := kept["model"].state_dict())
    return {key: tensor.bfloat16() for key, tensor in state.items()}


@pytest.mark.slow
def test_versions_follow_a_real_optimizer_bit_for_bit(far):
    versions = far(start_training)
    out = {key: torch.zeros_like(tensor) for key, tensor in far(train).items()}
    versions.get(out=out, dtype="bfloat16")
    for step in range(1, 51):
        expected = far(train)
        if step == 20:
            continue  # A replica that misses a version has no base for the next.
        get = versions.get if step % 2 else lambda **it: asyncio.run(versions.get_async(**it))
        assert get(out=out, dtype="bfloat16")[0] == step
        assert all(same(out[key], expected[key]) for key in out)
        assert "out did not hold the base" in last().whole if step == 21 else share_moved() < 0.1
    assert far(lambda: [ref.label for ref in tw.stats().refs]).count("versions 50") == 1
    far(lambda: kept.pop("versions").close())


def test_a_put_with_no_room_for_a_delta_goes_on_without(spawn):
    def put_twice():
        base = tw.put(noise(0, 24 * MIB), copy=False)
        filler = []
        with pytest.raises(tw.CapacityError):
            while True:
                filler.append(tw.get(tw.put(noise(0, MIB), copy=False)))
        return tw.put(noise(0, 24 * MIB), copy=False, base=base)

    with spawn(transports="tcp", pool_limit="16MiB")(put_twice) as ref:
        assert np.array_equal(
            tw.get(ref, out=np.zeros(24 * MIB, np.uint8), delta=True), noise(0, 24 * MIB)
        )
    assert last().whole == {"the value has no base": 24 * MIB}


SIZE = 32 * MIB


def large(version):
    """Its first 4 MiB have a tiny patch, and the rest takes 20 s on a slow link."""
    array = noise(0, SIZE)
    array[: 4 * MIB : 4096] += version
    array[4 * MIB :: 10] += version
    return array


def limit(rate):
    run(1, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms")


@pytest.fixture
def slow(hosts):
    limit("4mbit")
    yield
    run(1, "tc qdisc del dev eth0 root")


def begin(ref, is_stale=False, **options):
    out = kept["out"] = np.zeros(SIZE, np.uint8) if is_stale else large(0)
    first = out[0]
    kept["read"] = ThreadPoolExecutor().submit(tw.get, ref, out=out, delta=True, **options)
    eventually(lambda: out[0] != first)


def finish():
    assert np.array_equal(kept["read"].result(), large(1))
    return [each for each in tw.stats().transfers if each.nbytes or each.error]


@pytest.mark.slow
@pytest.mark.parametrize("error", [tw.PeerLostError, tw.ReleasedError])
def test_a_source_that_goes_midway_leaves_each_block_old_or_new(spawn, slow, error):
    source, reader = spawn(), spawn(host=2, threads=1)  # So that it asks for few blocks at a time.
    ref = source(lambda: put_after(large(0), large(1)))
    reader(begin, ref)
    source.kill() if error is tw.PeerLostError else ref.release()
    limit("1gbit")
    with pytest.raises(error) as caught:
        reader(finish)
    assert caught.value.out_touched
    out, old, new = (
        each.reshape(-1, BLOCK) for each in (reader(lambda: kept["out"]), large(0), large(1))
    )
    assert ((out == old).all(1) | (out == new).all(1)).all() and (out == old).all(1).any()


@pytest.mark.slow
def test_a_relay_passes_patches_on_even_through_a_stale_reader(spawn, slow):
    # On a loaded machine a reader may stall, and its follower rightly goes round it. The bytes are
    # checked in every attempt, and the route in the first in which no reader gave up on another.
    for _ in range(5):
        limit("4mbit")
        readers = [spawn(host=host) for host in (2, 3, 4)]
        before = sent(1)
        with put_after(large(0), large(1)) as ref:
            for number, reader in enumerate(readers):
                reader(begin, ref, is_stale=number == 1, relay=True)
            limit("40mbit")
            first, stale, third = [reader(finish) for reader in readers]
        if not any(each.error for each in first + stale + third):
            break
    assert first[0].saved > SIZE / 2 and not first[0].whole
    assert (
        f"pid {readers[0].pid}" in stale[0].peer and "out did not hold the base" in stale[0].whole
    )
    assert f"pid {readers[1].pid}" in third[0].peer and third[0].saved and not third[0].whole
    assert since(1, before)["eth0"] < SIZE


def halves(version):
    """Each half starts with a tiny patch. Cast to float16, the rest takes 16 s on a slow link."""
    array = noise(0, SIZE // 2).astype(np.float32).reshape(2, -1)
    array[:, :MIB:4096] += version
    array[:, MIB::7] += version
    return array


@pytest.mark.slow
def test_a_relay_of_merged_shards_with_a_cast_outlives_its_first_reader(spawn, slow):
    def start(ref):
        out = kept["out"] = halves(0).astype(np.float16)
        firsts, options = out[:, 0].copy(), {"dtype": "float16", "delta": True, "relay": True}
        kept["read"] = ThreadPoolExecutor().submit(tw.get, ref, out=out, **options)
        eventually(lambda: (out[:, 0] != firsts).any())

    def end():
        assert np.array_equal(kept["read"].result(), halves(1))
        return tw.stats().transfers

    old, new = (
        [tw.Shard(array[row : row + 1], (row, 0), array.shape) for row in range(2)]
        for array in map(halves, range(2))
    )
    leader, follower = spawn(host=2), spawn(host=3)
    with tw.merge(list(map(put_after, old, new))) as ref:
        leader(start, ref)
        follower(start, ref)
        leader.kill()
        limit("1gbit")
        transfers = follower(end)
    assert any(f"pid {leader.pid}" in each.peer and each.error for each in transfers)
    assert sum(each.saved for each in transfers) > SIZE / 2
    assert not any(each.whole for each in transfers)
