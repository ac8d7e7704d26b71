"""Arrays whose every byte can be checked."""

import ctypes
import functools
import mmap
import os

import numpy as np

MIB = 1 << 20


def noise(seed, nbytes):
    """No two words are alike, so a misplaced or stale range shows."""
    words = np.arange(-(-nbytes // 8), dtype=np.uint64) + np.uint64((seed << 40) + 1)
    return (words * np.uint64(0x9E3779B97F4A7C15)).view(np.uint8)[:nbytes]


def is_noise(array, seed, nbytes):
    return np.array_equal(array, noise(seed, nbytes))


def endless():
    """Ones that take seconds to cross if they are lent, and take little memory."""
    return _ones()[::2]


@functools.cache
def _ones():
    """One small file, mapped over and over. A broadcast array would cross as one byte."""
    size, whole = 16 * MIB, mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)
    array, file = np.frombuffer(whole, np.uint8), os.memfd_create("ones")
    os.write(file, b"\1" * size)
    place, fixed = ctypes.CDLL(None).mmap, 0x10
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    place.restype = ctypes.c_void_p
    for at in range(array.ctypes.data, array.ctypes.data + array.size, size):
        assert place(at, size, mmap.PROT_READ, mmap.MAP_SHARED | fixed, file, 0) == at
    os.close(file)
    return array


def landing_for_endless():
    """Zeros that take memory only as they are written."""
    return np.zeros(4 << 30, np.uint8)
