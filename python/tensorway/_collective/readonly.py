"""Decides whether a call may write to a read-only array, as Ray makes of every array argument."""

import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

_REMEDY = "pass a copy, such as array.copy(), and read the result from that"

# Reading the process's mappings takes far longer than a small collective.
_private: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check_writable(array: np.ndarray[Any, Any]) -> None:
    """Raises a `ValueError` unless the array is read-only only because it was unpickled from a
    buffer, and that buffer is this process's alone."""
    owner: Any = array
    while (base := _base(owner)) is not None:
        owner = base
    # If the memory itself takes writes, somebody has protected the array on purpose.
    if not _is_read_only_buffer(owner):
        raise ValueError(f"is read-only; {_REMEDY}")
    # One reference is the array's, one is `owner`, and one is the argument.
    if isinstance(owner, bytes) and sys.getrefcount(owner) > 3:
        raise ValueError(f"is a read-only view of bytes that are in use elsewhere; {_REMEDY}")
    if array.size == 0 or _private.get(id(array)) is array:
        return
    permissions, path = _mapping_at(array.ctypes.data)
    if "plasma" in path:
        raise ValueError(f"is read-only, and lies in Ray's shared object store; {_REMEDY}")
    if permissions != "rw-p":
        raise ValueError(f"is read-only, and lies in a shared or read-only mapping; {_REMEDY}")
    _private[id(array)] = array


def _base(view: object) -> object:
    if isinstance(view, memoryview):
        return view.obj
    return view.base if isinstance(view, np.ndarray) else None


def _is_read_only_buffer(owner: Any) -> bool:
    try:
        return not isinstance(owner, np.ndarray) and memoryview(owner).readonly
    except TypeError:
        return False


def _mapping_at(address: int) -> tuple[str, str]:
    """The permissions of the mapping, and the rest of its description."""
    with Path("/proc/self/maps").open(errors="replace") as mappings:
        for line in mappings:
            span, permissions, rest = line.split(maxsplit=2)
            if address < int(span.partition("-")[2], 16):
                return permissions, rest
    return "", ""
