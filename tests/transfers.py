"""What the processes of the network tests run: checked transfers, and a record of warnings."""

import hashlib
import logging

import numpy as np

import tensorway as tw

MIB = 1 << 20

_warnings = []


def put(nbytes, **options):
    """A ref to random bytes, and their digest."""
    array = np.random.default_rng(nbytes).bit_generator.random_raw(nbytes // 8 + 1)
    array = array.view(np.uint8)[:nbytes]
    return tw.put(array, **options), hashlib.sha1(array).digest()


def get(ref, digest, **options):
    """Checks the bytes, and returns the record of their transfer."""
    assert hashlib.sha1(tw.get(ref, **options)).digest() == digest
    return tw.stats().transfers[-1]


def record_warnings():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: _warnings.append(record.getMessage())
    logging.getLogger("tensorway").addHandler(handler)


def warnings():
    tw.configure()  # Which also emits what has been logged so far.
    return _warnings
