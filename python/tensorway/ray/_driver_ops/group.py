"""A group of actors, whose ranks check each other's inputs before any tensor moves.

A `Group` breaks for good on any failure. What can go wrong on one rank alone is therefore told to
the others first, so that all raise it and the group lives on.
"""

import functools
import hashlib
import itertools
import pickle
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.exceptions import RayError, RayTaskError

from tensorway._errors import Error, MismatchError
from tensorway._native import Cancel
from tensorway._runtime import process
from tensorway.ray import _rendezvous

# As many as the message of a group's error names.
_MAX_NAMED = 8


def as_task_error(error: Exception) -> RayTaskError:
    if isinstance(error, RayTaskError):
        return error
    return RayTaskError("tensorway", "".join(traceback.format_exception(error)), error)


@functools.lru_cache(maxsize=16)
def _digest(signature: tuple[str, ...]) -> int:
    return int.from_bytes(hashlib.blake2b("\n".join(signature).encode(), digest_size=7).digest())


class ActorGroup:
    """This actor's rank among `members`, which are the names of the actors."""

    def __init__(
        self,
        key: str,
        members: Sequence[str],
        rank: int,
        forming: float,
        cancel: Cancel | None = None,
    ) -> None:
        self.key, self.members, self.rank, self.size = key, tuple(members), rank, len(members)
        self._row, self._table = np.empty(2, np.int64), np.empty((self.size, 2), np.int64)
        try:
            self._group = _rendezvous.join(
                rank, self.size, f"ray-{key}", scope="", timeout=forming, cancel=cancel
            )
        except Error as error:
            raise self._naming_actors(error) from None

    def call(self, collective: str, *args: Any) -> None:
        try:
            getattr(self._group, collective)(*args, timeout=process.node().timeout)
        except Error as error:
            raise self._naming_actors(error) from None

    def agree(self, failure: Exception | None, signature: Sequence[str] = ()) -> None:
        """Raises on every rank if any has a `failure`, or if their forms differ."""
        rows = self.exchange(failure is not None, _digest(tuple(signature)))
        if failure is None and rows.count(rows[0]) == self.size:
            return
        for rank, row in enumerate(rows):
            if row[0]:
                error: Any = None if failure is None else as_task_error(failure)
                told = b"" if error is None else error.to_bytes()
                raise RayError.from_bytes(self.share(rank, told))
        for rank, row in enumerate(rows):
            if row != rows[0]:
                signatures = [
                    pickle.loads(self.share(at, pickle.dumps(signature))) for at in (0, rank)
                ]
                pairs = itertools.zip_longest(*signatures, fillvalue="nothing more")
                first, other = next(pair for pair in pairs if pair[0] != pair[1])
                mismatch = MismatchError(
                    f"rank 0, {self.members[0]}, has {first}, but "
                    f"rank {rank}, {self.members[rank]}, has {other}"
                )
                mismatch.ranks = 0, rank
                raise mismatch

    def exchange(self, first: int, second: int) -> list[list[int]]:
        """Every rank's two numbers."""
        self._row[0], self._row[1] = first, second
        self.call("allgather", self._table, self._row)
        rows: list[list[int]] = self._table.tolist()
        return rows

    def share(self, root: int, data: bytes) -> bytes:
        """The root's `data`."""
        size = np.array([len(data)], np.int64)
        self.call("broadcast", size, root)
        room = np.frombuffer(data if self.rank == root else bytearray(int(size[0])), np.uint8)
        self.call("broadcast", room, root)
        return room.tobytes()

    def abort(self, reason: str) -> None:
        self._group.abort(reason)

    def close(self) -> None:
        self._group.close()

    def _naming_actors(self, error: Error) -> Error:
        """Adds the id of each actor at fault. A group knows nothing of a rank that has not joined,
        and of the others only a name that they may share."""
        ranks = [rank for rank in error.ranks if rank != self.rank and rank < self.size]
        names = (f"; rank {rank} is {self.members[rank]}" for rank in ranks[:_MAX_NAMED])
        error.args = (str(error) + "".join(names),)
        return error
