"""What the tests of stores share."""

import os
import zlib
from pathlib import Path

import numpy as np

import tensorway as tw
from tensorway import _native
from tensorway._runtime import process
from tensorway._store.store import wrap


class Authority:
    """Makes one store of several units, as `start_store` does, with no need for Ray."""

    def __init__(self, *units, copies=2, tick=None):
        self._native = _native.Authority(process.node(), copies, tick)
        self.add(*units)
        self.store = wrap(self._native.store())

    def add(self, *units):
        self._native.add(process.node(), [unit._native for unit in units], None)


def joined(*units, **options):
    return Authority(*units, **options).store


def pid_of(unit):
    return int(unit.name.rpartition(" ")[2])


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
