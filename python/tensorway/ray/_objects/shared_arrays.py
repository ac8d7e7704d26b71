"""Makes private, writable arrays of those that Ray gives as read-only views of its store.

A copy for each reader would take many times the memory that plain Ray does. So large arrays are
mapped again, copy-on-write, from the store's own file.
"""

import contextlib
import functools
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

_WORTH_MAPPING = 32 << 20
"""A mapping holds a descriptor, and its first read costs as much as a copy."""


class _Mapping(mmap.mmap):
    originals: list[Any]
    """Ray reuses an object's memory once no view of it is left."""


def make_private(arrays: list[Any]) -> list[Any]:
    shared = [array for array in arrays if not array.flags.writeable and array.nbytes]
    mapped = _map(shared) if sum(array.nbytes for array in shared) >= _WORTH_MAPPING else {}
    return [
        array
        if array.flags.writeable
        else mapped[id(array)]
        if id(array) in mapped
        else array.copy("K")
        for array in arrays
    ]


def _map(arrays: list[Any]) -> dict[int, Any]:
    """By the id of the original. It is empty if the store's process is hidden from this one."""
    addresses, offset, inode = _mapping_at(max(arrays, key=lambda it: it.nbytes).ctypes.data)
    inside = [array for array in arrays if array.ctypes.data in addresses]
    start = min(array.ctypes.data for array in inside) // mmap.PAGESIZE * mmap.PAGESIZE
    length = max(array.ctypes.data + array.nbytes for array in inside) - start
    try:
        with open(_stores_file(inode), "rb") as file:
            if os.fstat(file.fileno())[1:3] != inode:
                raise FileNotFoundError("its descriptor has been used again")
            offset += start - addresses.start
            memory = _Mapping(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
    except OSError:
        _stores_file.cache_clear()
        return {}
    memory.originals = inside
    new: Any = np.ndarray
    return {
        id(it): new(it.shape, it.dtype, memory, it.ctypes.data - start, it.strides) for it in inside
    }


def _mapping_at(address: int) -> tuple[range, int, tuple[int, ...]]:
    """Its addresses, its offset in its file, and that file's inode and device."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, device, inode = line.split()[:5]
        if address in (addresses := range(*(int(end, 16) for end in span.split(b"-")))):
            major, minor = (int(number, 16) for number in device.split(b":"))
            return addresses, int(offset, 16), (int(inode), os.makedev(major, minor))
    raise ValueError("an array lies in no mapping")


@functools.lru_cache(maxsize=16)
def _stores_file(inode: tuple[int, ...]) -> Path:
    """Ray removes the file's name, and only its raylet keeps it open."""
    for name in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            for path in name.with_name("fd").iterdir() if name.read_bytes() == b"raylet\n" else ():
                with contextlib.suppress(OSError):
                    if path.stat()[1:3] == inode:
                        return path
    raise FileNotFoundError("no raylet shows the file")
