"""Arrays whose every byte can be checked."""

import numpy as np

MIB = 1 << 20


def noise(seed, nbytes):
    """No two words are alike, so a misplaced or stale range shows."""
    words = np.arange(-(-nbytes // 8), dtype=np.uint64) + np.uint64((seed << 40) + 1)
    return (words * np.uint64(0x9E3779B97F4A7C15)).view(np.uint8)[:nbytes]


def is_noise(array, seed, nbytes):
    return np.array_equal(array, noise(seed, nbytes))


def endless():
    """Ones that take seconds to cross if they are lent, and take no memory."""
    return np.broadcast_to(np.uint8(1), 4 << 30)


def landing_for_endless():
    """Zeros that take memory only as they are written."""
    return np.zeros(4 << 30, np.uint8)
