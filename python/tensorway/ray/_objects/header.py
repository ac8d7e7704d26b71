"""What a Ray object says of its leaves. It can be read before the object is unpickled."""

import pickle
from typing import Any, NamedTuple

from tensorway._compat.ray import objects

FORMAT = objects.PYTHON + b",tensorway"
"""The type of such an object in Ray."""


class Header(NamedTuple):
    """The object's first out-of-band buffer."""

    ticket: bytes | None
    """For the leaves, if they are in a unit."""
    node: str
    """The Ray node of that unit."""
    meta: bytes
    """Otherwise, the metadata of those that are torch's."""
    buffers: int
    """And how many of the next buffers have their bytes."""
    has_ties: bool
    """Whether two leaves were one view of the same memory, and so travel once."""

    def to_bytes(self) -> bytes:
        return pickle.dumps(tuple(self))

    @classmethod
    def read(cls, buffer: Any) -> "Header":
        return cls(*pickle.loads(buffer))
