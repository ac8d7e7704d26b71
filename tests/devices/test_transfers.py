"""Tensors on a device: on each double, and with `-m gpu` on a real GPU that two processes share.

What a process is to run is defined at the top level, so that plain pickle can send it.
"""

import asyncio
import gc

import numpy as np
import pytest
import torch

import tensorway as tw
from support import devices
from support.devices import assert_same, sample, to_device
from support.processes import eventually, kept

# More than two of a reader's windows, and a whole number of nothing.
LARGE = 17 * 2**20 + 3
MEDIUM = 2**19 + 1


def assorted(place=torch.Tensor.cpu):
    grid = place(sample(600 * 500).reshape(600, 500))
    return {
        "grid": grid,
        "tied": grid,
        "transposed": grid.t(),
        "gaps": grid[5::3, 7:400],
        "expanded": grid[0].expand(3, 500),
        "empty": grid[:0],
        "scalar": grid[3, 4],
        "parameter": torch.nn.Parameter(place(sample(9, 1))),
        "bfloat16": place(sample(MEDIUM, 2).bfloat16()),
        "bool": place(sample(7, 3) > 0),
        "small": [place(sample(1 + n, n)) for n in range(40)],
        "host": sample(MEDIUM, 4),
        "array": np.arange(5),
        "text": "step 7",
    }


def put_assorted(copy):
    return tw.put(assorted(to_device), copy=copy)


def check_assorted(ref, device=None, host="cpu"):
    value, expected = tw.get(ref, device=device), assorted()
    assert value.keys() == expected.keys()
    assert (value.pop("text"), value.pop("array").tolist()) == ("step 7", [0, 1, 2, 3, 4])
    assert value["tied"] is value["grid"] and value["transposed"].stride() == (1, 500)
    assert type(value["parameter"]) is torch.nn.Parameter
    pairs = [*zip(value.pop("small"), expected["small"], strict=True)]
    for got, wanted in pairs + [(value[key], expected[key]) for key in value]:
        assert_same(got, wanted.detach())
        assert got.device.type == (host if got is value["host"] else device or devices.DEVICE)


@pytest.mark.parametrize("copy", [True, False])
def test_a_value_that_mixes_devices_arrives_as_it_was(source, reader, copy):
    ref = source(put_assorted, copy)
    for process in (reader, source):
        process(check_assorted, ref)
        process(check_assorted, ref, "cpu")
    check_assorted(ref, "cpu")
    ref.release()


def put_expanded(copy):
    return tw.put(to_device(sample(500)).expand(300, -1), copy=copy)


def check_expanded(ref):
    expected = sample(500).expand(300, -1)
    got = tw.get(ref)
    assert (got.device.type, got.stride(), ref.nbytes) == (devices.DEVICE, (0, 1), 2000)
    assert_same(got, expected)
    for out in to_device(torch.zeros(300, 500)), torch.zeros(300, 500):
        assert_same(tw.get(ref, out=out), expected)


@pytest.mark.parametrize("copy", [True, False])
def test_an_expanded_tensor_on_a_device_stays_small(source, reader, copy):
    with source(put_expanded, copy) as ref:
        reader(check_expanded, ref)
        assert torch.equal(tw.get(ref, out=torch.zeros(300, 500))[-1], sample(500))


def check_all_on_device(ref):
    check_assorted(ref, devices.DEVICE, devices.DEVICE)


def test_device_moves_tensors_that_were_on_the_host(reader):
    with tw.put(assorted()) as ref:
        reader(check_all_on_device, ref)


def test_a_large_tensor_crosses_in_windows(source, reader, kind):
    ref = source(devices.put, LARGE)
    assert reader(devices.check, ref, LARGE) == ("shm" if kind == "any device" else "ipc", None)
    assert devices.check(ref, LARGE, device="cpu") == ("shm", None)
    ref.release()
    with tw.put(sample(LARGE)) as ref:
        reader(land_in_one, ref, LARGE)


def land_in_one(ref, count):
    out = to_device(torch.zeros(count))
    assert tw.get(ref, out=out) is out
    assert_same(out, sample(count))


@pytest.mark.parametrize("kind", ["any device", "cuda double"])
def test_values_cross_between_hosts(source, device_process, kind):
    far, refs = (
        device_process(kind, "far", 2),
        [source(put_assorted, False), source(devices.put, LARGE)],
    )
    far(check_assorted, refs[0])
    far(check_parts, refs[0])
    assert far(devices.check, refs[1], LARGE) == ("tcp", None)
    for ref in refs:
        ref.release()


def check_parts(ref):
    grid = assorted()["grid"]
    assert_same(tw.get(ref["grid"][3:, 9:490]), grid[3:, 9:490])
    assert_same(tw.get(ref["grid"][::2, ::3]), grid[::2, ::3])
    assert_same(tw.get(ref["transposed"][1:9]), grid.t()[1:9])
    assert_same(tw.get(ref["grid"][:, 1:], dtype="bfloat16"), grid[:, 1:].bfloat16())
    fused = to_device(torch.zeros(600, 1001))
    tw.get([ref["grid"], ref["tied"]], out=[fused[:, :500], fused[:, 501:]])
    assert_same(fused, torch.cat([grid, torch.zeros(600, 1), grid], 1))
    turned, host = to_device(torch.zeros(500, 600)).t(), torch.zeros(600, 500)
    tw.get([ref["grid"], ref["grid"]], out=[turned, host])
    assert_same(turned, grid)
    assert_same(host, grid)


def test_parts_casts_and_strided_targets(source, reader):
    ref = source(put_assorted, False)
    reader(check_parts, ref)
    source(check_parts, ref)
    ref.release()


def relay(ref):
    return devices.check(ref, LARGE, relay=True)


def test_readers_that_relay_land_on_their_devices(source, reader):
    ref = source(devices.put, LARGE)
    reader.start(relay, ref)
    devices.check(ref, LARGE, relay=True, device="cpu")
    reader.result()
    ref.release()


def put_rows(first, last):
    rows = to_device(sample(1000 * 600).reshape(1000, 600)[first:last])
    return tw.put({"w": tw.Shard(rows, (first, 0), (1000, 600))})


def check_columns(merged):
    out = to_device(torch.zeros(1000, 550))
    tw.get(merged, out={"w": tw.Shard(out, (0, 50), (1000, 600))})
    assert_same(out, sample(1000 * 600).reshape(1000, 600)[:, 50:])
    assert tw.get(merged)["w"].device.type == devices.DEVICE


def test_shards_on_devices_are_merged(source, reader):
    merged = tw.merge([source(put_rows, 0, 700), reader(put_rows, 700, 1000)])
    reader(check_columns, merged)
    merged.release()


def put_before_it_is_computed(count, copy):
    tensor, result = to_device(torch.zeros(count)), to_device(sample(count))
    devices.module().current_stream().synchronize()
    with devices.side_stream():
        devices.delay()
        tensor.copy_(result)
        ref = tw.put(tensor, copy=copy)
        if copy:
            tensor.fill_(1)
    kept["tensors"] = tensor, result
    return ref


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("count", [5, MEDIUM])
def test_readers_wait_for_the_work_queued_before_the_put(source, reader, count, copy):
    ref = source(put_before_it_is_computed, count, copy)
    reader(devices.check, ref, count)
    ref.release()


def land_after_earlier_writes(ref, count, in_a_coroutine):
    out = to_device(torch.zeros(count))
    with devices.side_stream() as stream:
        devices.delay()
        out.fill_(1)
        asyncio.run(tw.get_async(ref, out=out)) if in_a_coroutine else tw.get(ref, out=out)
        stream.synchronize()
    assert_same(out, sample(count))


@pytest.mark.parametrize("in_a_coroutine", [False, True])
@pytest.mark.parametrize("count", [5, MEDIUM])
def test_a_get_writes_after_the_work_queued_before_it(source, reader, count, in_a_coroutine):
    ref = source(devices.put, count)
    reader(land_after_earlier_writes, ref, count, in_a_coroutine)
    ref.release()


def give_up_on_a_busy_stream(ref):
    out = to_device(torch.zeros(MEDIUM))
    with devices.side_stream() as stream:
        devices.delay(3)
        with pytest.raises(tw.DeadlineError, match=f"earlier work on {devices.DEVICE}:0"):
            tw.get(ref, out=out, timeout=1)
    stream.synchronize()
    # A later job shows that the worker has come past the one that was called off.
    devices.check(ref, MEDIUM)
    assert_same(out, torch.zeros(MEDIUM))


def test_nothing_writes_out_after_a_timeout(source, reader):
    ref = source(devices.put, MEDIUM)
    reader(give_up_on_a_busy_stream, ref)
    ref.release()


def put_beside_a_stopped_stream():
    ready, early = devices.put(MEDIUM), to_device(sample(MEDIUM, 1))
    with devices.side_stream():
        kept["gate"] = devices.block()
        return ready, tw.put(early, copy=False)


def go_on():
    kept.pop("gate").set()


@pytest.mark.parametrize("kind", ["any device", "cuda double"])
def test_a_stopped_stream_holds_up_only_what_was_put_on_it(source, reader):
    ready, late = source(put_beside_a_stopped_stream)
    try:
        with pytest.raises(tw.DeadlineError):
            tw.get(late, device="cpu", timeout=0.1)
        reader.start(devices.check, late, MEDIUM, 1)
        devices.check(ready, MEDIUM, device="cpu")
    finally:
        source(go_on)
    reader.result()
    ready.release()
    late.release()


def test_memory_goes_back_to_torch_after_the_release_and_not_before(source, reader):
    # What an earlier test has left in one process may be waiting for the other.
    eventually(lambda: [process(forget) for process in (source, reader)] == [0, 0])
    ref = source(devices.put, MEDIUM, copy=False)
    reader(devices.check, ref, MEDIUM)
    assert source(devices.used) >= 4 * MEDIUM
    ref.release()
    eventually(lambda: source(devices.used) == reader(devices.used) == 0)


def forget():
    kept.clear()
    gc.collect()
    return devices.used()


def lend_and_free(count):
    tensor = to_device(sample(count))
    ref = tw.put(tensor, copy=False)
    devices.free(tensor)
    kept["tensors"] = to_device(torch.ones(count))
    return ref


@pytest.mark.parametrize("count", [5, MEDIUM])
def test_a_lent_storage_that_is_freed_gives_an_error(source, reader, count):
    for process in (reader, source):
        with pytest.raises(tw.ReleasedError, match="freed"):
            process(devices.check, source(lend_and_free, count), count)


def run_out_of_memory(ref):
    full = pytest.raises(tw.CapacityError, match=f"{devices.DEVICE}:0 is out of memory")
    with devices.room_for(LARGE), full:
        tw.get(ref)
    devices.check(ref, LARGE)


def put_on_a_full_device_and_write():
    tensor = to_device(sample(LARGE))
    with devices.room_for(LARGE):
        ref = tw.put(tensor)
    tensor.copy_(to_device(torch.zeros(LARGE)))
    return ref


def test_a_snapshot_that_a_device_has_no_room_for_is_kept_on_the_host(source, reader):
    with source(put_on_a_full_device_and_write) as ref:
        assert source(tw.stats).pool.used >= ref.nbytes
        for process in reader, source:
            process(devices.check, ref, LARGE)


def lend_and_write():
    tensor = to_device(sample(MEDIUM))
    ref = tw.put(tensor, copy=False)
    tensor.copy_(to_device(torch.zeros(MEDIUM)))
    return ref


def test_a_lent_tensor_that_is_written_gives_an_error(source, reader):
    with pytest.raises(tw.ReleasedError, match="written"):
        reader(devices.check, source(lend_and_write), MEDIUM)


def test_a_full_device_is_a_clear_error_that_harms_nobody(source, reader):
    ref = source(devices.put, LARGE)
    reader(run_out_of_memory, ref)
    ref.release()


def fill_store(store):
    store.put(to_device(sample(4 * MEDIUM).reshape(MEDIUM, 4)).t(), keys=list("abcd"))
    store.put({f"row {n}": to_device(sample(3 * n, n).reshape(3, n)) for n in (1, 2)})
    store.put({"assorted": assorted(to_device)})


def check_store(store):
    rows = sample(4 * MEDIUM).reshape(MEDIUM, 4).t()
    results = [store.get(list("db"), batch="dense"), store.get("a"), store.get("assorted")["gaps"]]
    assert {result.device.type for result in results} == {devices.DEVICE}
    for got, expected in zip(results, [rows[[3, 1]], rows[0], assorted()["gaps"]], strict=True):
        assert_same(got, expected)
    assert_same(store.get(list("abcd"), out=to_device(torch.zeros(MEDIUM, 4)).t()), rows)
    assert [row.is_cpu for row in store.get(["a", "row 2"], device="cpu")] == [True, True]


def test_the_store_takes_and_gives_tensors_on_devices(source, reader):
    with tw.Store(capacity="64MiB") as store:
        source(fill_store, store)
        reader(check_store, store)
        jagged = store.get(["row 2", "row 1"], batch="jagged", device="cpu")
        assert_same(jagged.values(), torch.cat([sample(3 * n, n).reshape(3, n) for n in (2, 1)], 1))


@pytest.mark.parametrize("kind", ["any device"])
def test_a_process_without_the_device_is_told_to_ask_for_the_cpu(source):
    ref = source(devices.put, 5)
    with pytest.raises(tw.ConfigError, match=r'on toy, .* no such device; pass device="cpu"'):
        tw.get(ref)
    with pytest.raises(tw.ConfigError, match="device is 'abacus'"):
        tw.get(ref, device="abacus")
    with pytest.raises(tw.ConfigError, match="sees only 2"):
        source(devices.check, ref, 5, device="toy:2")
    ref.release()


def check_placement(ref):
    torch.toy.set_device(1)
    try:
        values = [tw.get(ref), asyncio.run(tw.get_async(ref)), tw.get(ref, device="toy:0")]
        with tw.put([values[0], values[2]]) as both:
            values += tw.get(both, out=[torch.empty_like(values[0]) for _ in range(2)])
    finally:
        torch.toy.set_device(0)
    assert [value.device.index for value in values] == [1, 1, 0, 1, 1]
    for value in values:
        assert_same(value, sample(MEDIUM))


@pytest.mark.parametrize("kind", ["any device", "cuda double"])
def test_a_tensor_lands_on_the_current_device(source, reader):
    ref = source(devices.put, MEDIUM)
    reader(check_placement, ref)
    ref.release()


def select_only_the_second_device(ref):
    torch.toy.selected.clear()
    torch.toy.set_device(1)
    try:
        values = [tw.get(ref, device="toy"), asyncio.run(tw.get_async(ref, device="toy"))]
    finally:
        selected = set(torch.toy.selected)
        torch.toy.set_device(0)
    assert selected == {1} and [value.device.index for value in values] == [1, 1]


@pytest.mark.parametrize("kind", ["any device"])
def test_no_thread_touches_a_device_that_its_process_does_not_use(reader):
    with tw.put(sample(5)) as ref:
        reader(select_only_the_second_device, ref)


@pytest.mark.parametrize("kind", ["any device"])
def test_small_tensors_cross_to_the_host_and_back_in_one_copy(source, reader):
    ref = source(lambda: tw.put([to_device(sample(100, seed)) for seed in range(200)]))
    before = [process(lambda: torch.toy.copies) for process in (source, reader)]
    reader(lambda: kept.update(got=tw.get(ref)))
    assert [p(lambda: torch.toy.copies) - 1 for p in (source, reader)] == before
    reader(
        lambda: assert_same(torch.cat(kept["got"]), torch.cat([sample(100, n) for n in range(200)]))
    )
    ref.release()


@pytest.mark.parametrize("kind", ["cuda double"])
def test_more_readers_than_buffers_are_all_served(source):
    async def crowd():
        return await asyncio.gather(*(tw.get_async(ref, device="cpu") for _ in range(24)))

    ref, expected = source(devices.put, 3 * 2**20), sample(3 * 2**20)
    for value in asyncio.run(crowd()):
        assert_same(value, expected)
    ref.release()


def put_cast(copy):
    value = {"w": to_device(sample(MEDIUM)), "gaps": to_device(sample(40))[::2], "host": sample(5)}
    return tw.put(value | {"ids": to_device(torch.arange(3))}, copy=copy, dtype="bfloat16")


def check_cast_views(ref):
    whole = sample(MEDIUM).bfloat16()
    got = tw.get(ref)
    assert_same(got["w"], whole)
    assert_same(got["gaps"], sample(40)[::2].bfloat16())
    assert_same(got["host"], sample(5).bfloat16())
    assert_same(got["ids"], torch.arange(3))
    assert_same(tw.get(ref["w"][3:], dtype="float32"), whole[3:].float())
    out = to_device(torch.zeros(4, 6, dtype=torch.bfloat16))
    tw.get(ref["w"][:48].reshape(2, 2, 2, 6)[:, 1].transpose(0, 1).reshape(4, 6), out=out)
    assert_same(out, whole[:48].reshape(2, 2, 2, 6)[:, 1].transpose(0, 1).reshape(4, 6))


@pytest.mark.parametrize("copy", [True, False])
def test_a_put_casts_on_the_device_and_a_get_widens_or_rearranges(source, reader, copy):
    with source(put_cast, copy) as ref:
        reader(check_cast_views, ref)


def version_of(number):
    grid = sample(1200 * 1000).reshape(1200, 1000).bfloat16()
    grid.flatten()[:: 97 + number] += number
    return grid


def put_delta(copy):
    def value(number):
        return {"w": to_device(version_of(number).float()), "host": version_of(number)}

    with tw.put(value(0), dtype="bfloat16") as base:
        return tw.put(value(1), base=base, copy=copy, dtype="bfloat16")


def check_delta(ref):
    """Gives why any bytes moved whole, for targets that hold the base and that do not."""
    reasons = []
    for number in 0, 2:
        wide = to_device(torch.zeros(1200, 1003, dtype=torch.bfloat16))
        wide[:, :1000].copy_(version_of(number))
        for out in to_device(version_of(number)), wide[:, :1000]:
            got = tw.get(ref, out={"w": out, "host": version_of(number)}, delta=True)
            assert_same(got["w"], version_of(1))
            assert_same(got["host"], version_of(1))
            reasons.append(list(tw.stats().transfers[-1].whole))
    return reasons


@pytest.mark.parametrize("copy", [True, False])
def test_a_delta_goes_from_one_device_to_another_on_a_second_host(
    source, device_process, kind, copy
):
    reader = device_process(kind, "reader", host=2)
    with source(put_delta, copy) as ref:
        reasons = reader(check_delta, ref)
    if copy:
        assert reasons == [[], [], ["out did not hold the base"], ["out did not hold the base"]]
    else:
        assert reasons == [["the value has no base"]] * 4
    assert reader(devices.breaches) == 0
