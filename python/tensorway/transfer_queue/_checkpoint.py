"""Saves all that a store has to a folder, and loads it again. docs/store.md gives the format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorway import _native
from tensorway._errors import CapacityError, MismatchError, MissingKeyError
from tensorway._runtime import process
from tensorway._store import reading, table, writing
from tensorway.transfer_queue import _parts

FORMAT = 1

_FOLDER = "tensorway"
_MANIFEST = "manifest.json"
# These bound the memory that saving and loading take, and the header of a part.
_PART_BYTES = 64 << 20
_PART_VALUES = 1 << 14


def save(
    store: _native.Store, parent: Path, timeout: float | None, cancel: _native.Cancel | None
) -> None:
    """The manifest is replaced last, so a crash leaves the old checkpoint or the new one."""
    folder, parts = parent / _FOLDER, list[dict[str, Any]]()
    listing = store.listing(process.node(), True, timeout, cancel)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for field, sizes in listing.items():
            for keys in _groups(sizes):
                if values := _get_remaining(store, keys, field, timeout, cancel):
                    data = _parts.dumps(values)
                    digest = _digest(data)
                    _write(_path(folder, digest), data)
                    nbytes = sum(map(sizes.__getitem__, values))
                    parts.append({"field": field, "sha256": digest, "bytes": nbytes})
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


def load(
    store: _native.Store, parent: Path, timeout: float | None, cancel: _native.Cancel | None
) -> None:
    """Replaces what the store has, once every part has been read and found sound."""
    folder, node = parent / _FOLDER, process.node()
    parts = _read_manifest(folder)
    wanted = sum(_bytes_needed(_read_part(folder, part)) for part in parts)
    units = store.usage(node, timeout)
    if wanted > (capacity := sum(unit[2] for unit in units)):
        error = CapacityError(
            f"the checkpoint in {parent} has {wanted} bytes, and the store holds {capacity}"
        )
        error.used, error.wanted, error.capacity = sum(unit[1] for unit in units), wanted, capacity
        raise error
    old = list(set().union(*store.listing(node, False, timeout, cancel).values()))
    for start in range(0, len(old), _PART_VALUES):
        store.delete(node, old[start : start + _PART_VALUES], timeout, cancel)
    for part in parts:
        _put(store, part["field"], _read_part(folder, part), timeout, cancel)


def _bytes_needed(values: dict[str, Any]) -> int:
    """More than a part's ``bytes`` if its values have much beside their tensors."""
    schemas, _, lens = writing.column(list(values), list(values.values())).description
    return sum(memoryview(lens).cast("q")) + sum(map(_native.Store.form_room, schemas))


def _groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    keys, nbytes = list[str](), 0
    # Shorter first, which for numbers is their order, and so that in which they are read.
    for key in sorted(sizes, key=len):
        if keys and (nbytes + sizes[key] > _PART_BYTES or len(keys) == _PART_VALUES):
            yield keys
            keys, nbytes = [], 0
        keys.append(key)
        nbytes += sizes[key]
    yield keys


def _get_remaining(
    store: _native.Store, keys: list[str], field: str, *limits: Any
) -> dict[str, Any]:
    """Skips keys that have gone, since other clients may be clearing samples meanwhile."""
    while True:
        try:
            (values,) = table.get(store, keys, [field], reading.separately, *limits)
            return dict(zip(keys, values, strict=True))
        except MissingKeyError as error:
            gone = set(error.keys)
            keys = [key for key in keys if key not in gone]


def _put(store: _native.Store, field: str, values: dict[str, Any], *limits: Any) -> None:
    """A batch goes whole to one unit, so one that none has room for is split."""
    try:
        table.put(store, list(values), {field: list(values.values())}, False, *limits)
    except CapacityError:
        if len(values) == 1:
            raise
        items = list(values.items())
        for half in items[: len(items) // 2], items[len(items) // 2 :]:
            _put(store, field, dict(half), *limits)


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
