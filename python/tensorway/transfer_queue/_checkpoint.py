"""Saves all that a store has to a folder, and loads it again. docs/store.md gives the format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorway import _native
from tensorway._errors import CapacityError, MismatchError
from tensorway._runtime import process
from tensorway._store import reading, table, writing
from tensorway.transfer_queue import _keys, _parts, _room

FORMAT = 1

_FOLDER = "tensorway"
_MANIFEST = "manifest.json"
# These bound the memory that saving and loading take, and the header of a part.
_PART_BYTES = 64 << 20
_PART_VALUES = 1 << 14


def save(
    snapshot: _native.Snapshot, parent: Path, timeout: float | None, cancel: _native.Cancel | None
) -> None:
    """The manifest is replaced last, so a crash leaves the old checkpoint or the new one."""
    folder, parts = parent / _FOLDER, list[dict[str, Any]]()
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for field, listed in snapshot.listing().items():
            for keys, entry in _groups(snapshot, field, listed, timeout, cancel):
                (values,) = table.get(snapshot, keys, [field], reading.separately, timeout, cancel)
                data = _parts.dumps(dict(zip(map(_keys.index_of, keys), values, strict=True)))
                digest = _digest(data)
                _write(_path(folder, digest), data)
                parts.append({"field": field, "sha256": digest, **entry})
        _sync(folder)
        manifest = {"format": FORMAT, "parts": parts, "sha256": _checksum(parts)}
        _write(folder / _MANIFEST, json.dumps(manifest, indent=1).encode())
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    _sync(folder)
    _sync(parent)
    for stale in set(folder.glob("*.safetensors")) - {_path(folder, p["sha256"]) for p in parts}:
        stale.unlink()


def _groups(
    snapshot: _native.Snapshot, field: str, listed: list[str], *limits: Any
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """The keys of each part of a field, and what its entry in the manifest says of them."""
    alike: dict[tuple[str, int], list[tuple[str, int]]] = {}
    # Shorter first, which for numbers is their order, and so that in which they are read.
    listed.sort(key=len)
    for start in range(0, len(listed), _PART_VALUES):
        info = table.describe(snapshot, listed[start : start + _PART_VALUES], field, *limits)
        for key, schema, nbytes in zip(
            info.keys, info.each_schema(), info.lens.tolist(), strict=True
        ):
            kind = key.partition("@")[2], getattr(schema, "ragged_dim", 0)
            alike.setdefault(kind, []).append((key, nbytes))
    for (partition, ragged_dim), values in alike.items():
        keys, total = list[str](), 0
        entry = {"partition": partition, "ragged_dim": ragged_dim}
        for key, nbytes in values:
            if keys and (total + nbytes > _PART_BYTES or len(keys) == _PART_VALUES):
                yield keys, entry | {"bytes": total}
                keys, total = [], 0
            keys.append(key)
            total += nbytes
        yield keys, entry | {"bytes": total}


def load(
    store: _native.Store,
    parent: Path,
    partitions: Mapping[int, str] | None,
    timeout: float | None,
    cancel: _native.Cancel | None,
) -> None:
    """Replaces what the store has, once every part has been read and found sound, and to fit.

    `partitions` has that of each sample that the controller will know, if its file is there.
    """
    folder, node = parent / _FOLDER, process.node()
    parts, room = _read_manifest(folder), _room.Room(store.usage(node, timeout))
    for part in parts:
        room.add(part["field"], *_read_samples(folder, part, partitions))
    room.check(f"the checkpoint in {parent}")
    store.clear(node, timeout, cancel)
    for part in parts:
        _put(store, part["field"], *_read_samples(folder, part, partitions), timeout, cancel)


def _read_samples(
    folder: Path, part: dict[str, Any], partitions: Mapping[int, str] | None
) -> tuple[list[str], writing.Rows]:
    """The keys and values of a part, but for those of samples that the controller does not have."""
    values, own = _read_part(folder, part), part.get("partition")
    if partitions is None and own is None:
        raise FileNotFoundError(
            f"{folder} does not say which partition each sample is in, and the controller's file "
            "is not beside it"
        )
    keys = {}
    for index in values:
        if partitions is None:
            keys[index] = f"{index}@{own}"
        elif int(index) in partitions:
            suffix = _keys.suffix(partitions[int(index)])
            if own is None or suffix == f"@{own}":
                keys[index] = index + suffix
    return list(keys.values()), writing.Rows(map(values.get, keys), part.get("ragged_dim", 0))


def _put(
    store: _native.Store, field: str, keys: list[str], rows: writing.Rows, *limits: Any
) -> None:
    """A batch goes whole to a unit, so one that none has room for is split."""
    try:
        table.put(store, keys, {field: rows}, False, limits[0], limits[1], is_restored=True)
    except CapacityError:
        if len(keys) == 1:
            raise
        for half in slice(len(keys) // 2), slice(len(keys) // 2, None):
            _put(store, field, keys[half], writing.Rows(rows[half], rows.ragged_dim), *limits)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(parts: object) -> str:
    return _digest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def _path(folder: Path, digest: str) -> Path:
    return folder / f"{digest[:32]}.safetensors"


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name("draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(path: Path, why: str) -> MismatchError:
    return MismatchError(f"the checkpoint is damaged: {path} {why}")


def _read_manifest(folder: Path) -> list[dict[str, Any]]:
    path = folder / _MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} is missing: the checkpoint is damaged, or another backend saved it"
        ) from None
    except (ValueError, RecursionError):
        raise _damaged(path, "is not JSON") from None
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int:
        raise _damaged(path, "names no format")
    if manifest["format"] != FORMAT:
        raise MismatchError(
            f"{path} has format {manifest['format']}, and this Tensorway reads format {FORMAT}"
        )
    parts = manifest.get("parts")
    if not isinstance(parts, list) or manifest.get("sha256") != _checksum(parts):
        raise _damaged(path, "does not match its checksum")
    if not all(map(_is_entry, parts)):
        raise _damaged(path, "has an entry without a field, a size and a checksum")
    return parts


def _is_entry(part: Any) -> bool:
    kinds = {"field": str, "bytes": int, "sha256": str}
    return (
        isinstance(part, dict)
        and all(type(part.get(name)) is kind for name, kind in kinds.items())
        and part["bytes"] >= 0
        and type(part.get("partition", "")) is str
        and re.fullmatch("[0-9a-f]{0,16}", part.get("partition", "")) is not None
        and type(part.get("ragged_dim", 0)) is int
        and part.get("ragged_dim", 0) >= 0
        and re.fullmatch("[0-9a-f]{64}", part["sha256"]) is not None
    )


def _read_part(folder: Path, part: dict[str, Any]) -> dict[str, Any]:
    path = _path(folder, part["sha256"])
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise _damaged(path, "is missing") from None
    if _digest(data) != part["sha256"]:
        raise _damaged(path, "does not match its checksum")
    try:
        return _parts.loads(data)
    except MemoryError:
        raise
    except Exception as error:  # Unpickling may raise anything, as when a class has been renamed.
        why = f"{type(error).__name__}: {error}"
        raise MismatchError(f"cannot load field {part['field']!r} from {path}: {why}") from error
