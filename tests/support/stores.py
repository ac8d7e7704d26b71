"""What the tests of stores share."""

import os
import zlib
from pathlib import Path

import numpy as np

import tensorway as tw
from tensorway._store.store import of_units, units_of


def joined(*stores):
    """One store of several units, as `start_store` makes, with no need for Ray."""
    return of_units([unit for store in stores for unit in units_of(store)])


def used(store):
    return [unit.used for unit in store.stats()]


def filled(mark, nbytes):
    return np.full(nbytes, mark, np.uint8)


def sealed_noise(random, nbytes):
    """Random bytes, followed by their checksum."""
    body = random.bytes(nbytes)
    return np.frombuffer(body + zlib.crc32(body).to_bytes(4), np.uint8)


def is_intact(value):
    return zlib.crc32(value[:-4]).to_bytes(4) == value[-4:].tobytes()


def mapped_stores(pid=None):
    return Path(f"/proc/{pid or os.getpid()}/maps").read_text().count("tensorway-store")


def last_path():
    return tw.stats().transfers[-1].path
