"""The files in which the backend of TransferQueue saves its store."""

import contextlib
import hashlib
import importlib
import json
import random
import shutil
import sys
import types

import pytest
import safetensors.torch
import torch

import tensorway as tw
from support import TESTS
from support.queues import every_kind, in_full
from support.samples import MIB
from support.stores import filled, joined, used
from tensorway._store import reading, table

RECORDED = TESTS / "recorded" / "checkpoint-1"
KEYS = ["0", "2", "10"]
PARTITIONS = dict.fromkeys(range(10_000), "p")
"""What the controller's file would say."""


def in_store(keys):
    return sys.modules["tensorway.transfer_queue"]._keys.of_samples(keys, ["p"] * len(keys))


@pytest.fixture(scope="module")
def backend(cluster):
    """Imported after `ray.init`, for the reason that `queues.running` gives."""
    return importlib.import_module("tensorway.transfer_queue")


@pytest.fixture
def save(backend):
    def save(store, folder):
        snapshot = store._native.snapshot(tw._runtime.process.node(), lambda: None, None, None)
        with contextlib.closing(snapshot):
            backend._checkpoint.save(snapshot, folder, None, None)

    return save


@pytest.fixture
def load(backend):
    def load(store, folder, partitions=PARTITIONS):
        backend._checkpoint.load(store._native, folder, partitions, None, None)

    return load


@pytest.fixture
def store():
    with tw.Store("16MiB") as store:
        yield store


@pytest.fixture
def full(backend):
    with tw.Store("16MiB") as store:
        put(store, KEYS, backend._fields.columns(every_kind(), 3, None))
        yield store


def put(store, keys, fields):
    table.put(store._native, in_store(keys), fields, False, None, None)


def contents(store):
    def values(field, keys):
        return table.get(store._native, keys, [field], reading.separately, None, None)[0]

    fields = store._native.listing(tw._runtime.process.node(), None, None).items()
    return {field: (list(keys), in_full(values(field, list(keys)))) for field, keys in fields}


def manifest_of(folder):
    return json.loads((folder / "tensorway" / "manifest.json").read_text())


def test_a_checkpoint_of_format_1_loads(load, store, full):
    load(store, RECORDED)
    assert contents(store) == contents(full)


def test_loading_replaces_all_that_the_store_had(save, load, store, full, tmp_path):
    put(store, ["0", "7"], {"dense": ["old", "old"], "other": [1, 2]})
    save(full, tmp_path)
    load(store, tmp_path)
    assert contents(store) == contents(full)
    store.delete(in_store(KEYS))
    save(store, tmp_path)
    load(full, tmp_path)
    assert contents(full) == {} and len(list((tmp_path / "tensorway").iterdir())) == 1


def test_safetensors_alone_reads_the_tensors(save, full, tmp_path):
    save(full, tmp_path)
    files = {part["field"]: part["sha256"][:32] for part in manifest_of(tmp_path)["parts"]}

    def read(field):
        return safetensors.torch.load_file(tmp_path / "tensorway" / f"{files[field]}.safetensors")

    data = every_kind()
    assert in_full(read("jagged")) == in_full(dict(zip(KEYS, data["jagged"].unbind(), strict=True)))
    assert torch.equal(read("dicts")["inner.0"], data["dicts"][0]["pixels"])


def test_it_loads_into_other_units_if_they_have_the_room(save, load, store, tmp_path):
    put(store, list("012345"), {"x": [filled(mark, MIB) for mark in range(6)]})
    save(store, tmp_path)
    units = [tw.Store("5MiB") for _ in range(3)]
    with joined(*units) as three, tw.Store("5MiB") as small:
        load(three, tmp_path)
        (rows,) = table.get(
            three._native, in_store("012345"), ["x"], reading.separately, None, None
        )
        assert [(row.min(), row.max(), len(row)) for row in rows] == [(m, m, MIB) for m in range(6)]
        put(small, ["9"], {"x": [filled(9, 100)]})
        with pytest.raises(tw.CapacityError) as caught:
            load(small, tmp_path)
        assert (caught.value.wanted, caught.value.capacity, used(small)) == (
            6 * MIB,
            5 * MIB,
            [100],
        )


def test_a_load_whose_values_fit_in_no_units_whole_changes_nothing(save, load, store, tmp_path):
    put(store, list("0123"), {"x": [filled(mark, 2 * MIB) for mark in range(4)]})
    save(store, tmp_path)
    with joined(*(tw.Store("3MiB") for _ in range(3)), copies=1) as three:
        put(three, ["9"], {"x": [filled(9, 100)]})
        with pytest.raises(tw.CapacityError, match="each value whole in one unit"):
            load(three, tmp_path)
        assert sum(used(three)) == 100
    with tw.Store("3MiB", spill=tmp_path) as spilling:
        load(spilling, tmp_path)
        assert spilling.stats()[0].values == 4


def test_without_the_controllers_file_only_a_checkpoint_with_partitions_loads(
    save, load, store, full, tmp_path
):
    with pytest.raises(FileNotFoundError, match="which partition"):
        load(store, RECORDED, None)
    save(full, tmp_path)
    load(store, tmp_path, None)
    assert contents(store) == contents(full)


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_save_that_fails_leaves_the_old_checkpoint_or_none(
    backend, save, load, store, full, tmp_path, monkeypatch, writes
):
    save(full, tmp_path / "old")
    put(store, ["1"], {"x": [torch.ones(2)], "y": ["text"]})
    for name in "old", "new":
        with monkeypatch.context() as patch:
            left, write = iter(range(writes)), backend._checkpoint._write

            def until_the_disk_is_full(path, data, left=left, write=write):
                if next(left, None) is None:
                    raise OSError(28, "No space left on device")
                write(path, data)

            patch.setattr(backend._checkpoint, "_write", until_the_disk_is_full)
            with pytest.raises(OSError, match="No space"):
                save(store, tmp_path / name)
    load(store, tmp_path / "old")
    assert contents(store) == contents(full) and not any((tmp_path / "new").iterdir())


def test_another_format_or_backend_is_named(save, load, store, tmp_path):
    with pytest.raises(FileNotFoundError, match="another backend"):
        load(store, tmp_path)
    save(store, tmp_path)
    newer = manifest_of(tmp_path) | {"format": 2}
    (tmp_path / "tensorway" / "manifest.json").write_text(json.dumps(newer))
    with pytest.raises(tw.MismatchError, match=r"has format 2, and .* reads format 1"):
        load(store, tmp_path)


def damage(data, noise):
    """Other bytes than `data`, or ``None`` for a file that has gone."""
    at = noise.randrange(len(data))
    end = at + noise.randint(1, 40)
    flipped = bytes([data[at] ^ 1 << noise.randrange(8)])
    return noise.choice(
        [
            *[data[:at] + flipped + data[at + 1 :]] * 4,
            data[:at],
            data[:at] + data[end:],
            data[:end] + data[at:],
            data[:at] + noise.randbytes(end - at) + data[end:],
            data + b"\0" * (end - at),
            None,
        ]
    )


def test_a_damaged_checkpoint_is_refused_by_name_and_changes_nothing(load, store, tmp_path):
    folder = shutil.copytree(RECORDED, tmp_path / "copy")
    manifest, files = manifest_of(folder), sorted((folder / "tensorway").iterdir())
    put(store, ["5"], {"x": ["mine"]})
    mine, noise = contents(store), random.Random(6)
    for _ in range(400):
        file = noise.choice([noise.choice(files), folder / "tensorway" / "manifest.json"])
        sound = file.read_bytes()
        damaged = damage(sound, noise)
        file.unlink() if damaged is None else file.write_bytes(damaged)
        try:
            load(store, folder)
        except (tw.MismatchError, FileNotFoundError) as error:
            assert str(file) in str(error) and contents(store) == mine
        else:
            # Only the manifest's white space means nothing.
            assert file.suffix == ".json" and manifest_of(folder) == manifest
            store.delete(in_store(KEYS))
            put(store, ["5"], {"x": ["mine"]})
        file.write_bytes(sound)


def test_nonsense_under_true_checksums_is_refused_or_loads_whole(backend, load, store, tmp_path):
    """As a faulty converter would write it, so that the noise gets past the checksums."""
    folder, noise, outcomes = tmp_path / "tensorway", random.Random(6), set()
    shutil.copytree(RECORDED / "tensorway", folder)
    entries = manifest_of(tmp_path)["parts"]
    for _ in range(600):
        entry = dict(noise.choice(entries))
        if noise.random() < 0.25:
            nonsense = noise.choice([None, -1, 0.5, True, [], {}, "", "../manifest", "\0" * 64])
            entry = noise.choice([entry | {noise.choice(list(entry)): nonsense}] * 3 + [nonsense])
        else:
            data = (folder / f"{entry['sha256'][:32]}.safetensors").read_bytes()
            header = 8 + int.from_bytes(data[:8], "little")  # What a pickle does is its own affair.
            data = (damage(data[:header], noise) or b"") + data[header:]
            entry["sha256"] = hashlib.sha256(data).hexdigest()
            (folder / f"{entry['sha256'][:32]}.safetensors").write_bytes(data)
        manifest = {"format": 1, "parts": [entry], "sha256": backend._checkpoint._checksum([entry])}
        (folder / "manifest.json").write_text(json.dumps(manifest))
        put(store, ["5"], {"x": ["mine"]})
        before = contents(store)
        try:
            load(store, tmp_path)
        except tw.MismatchError as error:
            assert str(folder) in str(error) and contents(store) == before
            outcomes.add("refused")
        else:
            assert {field: len(keys) for field, (keys, _) in contents(store).items()} == {
                entry["field"]: 3
            }
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


def test_a_value_whose_class_has_gone_is_named(save, load, store, tmp_path, monkeypatch):
    module = types.ModuleType("rewards")
    module.Score = type("Score", (), {"__module__": "rewards"})
    monkeypatch.setitem(sys.modules, "rewards", module)
    put(store, ["1"], {"score": [module.Score()]})
    save(store, tmp_path)
    del module.Score
    with pytest.raises(tw.MismatchError, match=r"field 'score' from .*: AttributeError.*Score"):
        load(store, tmp_path)


def test_what_samples_hold_beside_tensors_counts_before_the_store_is_emptied(
    save, load, store, tmp_path
):
    samples = [{"pixels": torch.ones(4), "text": f"{n:20000}"} for n in range(100)]
    put(store, list(map(str, range(100))), {"x": samples})
    save(store, tmp_path)
    with tw.Store("1MiB") as small:
        put(small, ["9"], {"x": [filled(9, 100)]})
        with pytest.raises(tw.CapacityError) as caught:
            load(small, tmp_path)
        assert caught.value.wanted > 2_000_000 and used(small) == [100]
