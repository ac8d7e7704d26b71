"""The messages that ranks exchange while they set NCCL up.

These are tagged messages, since the group's collectives are queued behind the call that needs NCCL.
"""

import math
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from tensorway import _native
from tensorway._collective.operands import ReservedTag
from tensorway._compat.torch.distributed import c10d

_VOTE, _KEY = ReservedTag(-(2**63)), ReservedTag(-(2**63) + 1)
_RECORD_SIZE = 4096
_MAX_ERROR_LENGTH = 600
_POLL_INTERVAL = 0.002


class Bootstrap:
    """Its messages have no timeout, since the waiting collective's timeout covers them."""

    def __init__(
        self, group: _native.Group, rank: int, size: int, has_failed: Callable[[], bool]
    ) -> None:
        self._group, self.rank, self.size, self._has_failed = group, rank, size, has_failed

    def send(self, item: object, to: int, tag: int) -> None:
        record = np.frombuffer(pickle.dumps(item).ljust(_RECORD_SIZE), np.uint8)
        if len(record) > _RECORD_SIZE:
            raise RuntimeError(f"torch wants {len(record)} bytes passed on, which is too many")
        self._group.call("send", None, record, tag, to, False, math.inf)

    def irecv(self, sender: int | None, tag: int) -> "_PendingMessage":
        record = np.empty(_RECORD_SIZE, np.uint8)
        return _PendingMessage(
            self._group.call("recv", None, record, tag, sender, True, math.inf), record
        )

    def send_to_all(self, item: object, tag: int) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self.send(item, rank, tag)

    def vote(
        self, attempt: Callable[[], Any], check_results: Callable[[list[Any]], str | None]
    ) -> Any:
        """Runs `attempt` on every rank, and gives all ranks the same failure message, if any.

        That is what `attempt` raises on some rank, or what `check_results` makes of all results.
        One rank's error ends the wait for the others' attempts.
        """
        own = _start(attempt, self.rank)
        if self.rank:
            decision = self.irecv(0, _VOTE)
            while not (own.done() or decision.done()):
                time.sleep(_POLL_INTERVAL)
            self.send(own.result() if own.done() else (None, None), 0, _VOTE)
            return decision.result()
        pending = [self.irecv(rank, _VOTE) for rank in range(1, self.size)]
        replies: list[Future[Any] | _PendingMessage] = [own, *pending]
        while True:
            votes = [reply.result() for reply in replies if reply.done()]
            failure = next((failure for failure, _ in votes if failure), None)
            if failure or len(votes) == self.size:
                break
            if self._has_failed():
                raise RuntimeError("the group has failed")
            time.sleep(_POLL_INTERVAL)
        failure = failure or check_results([result for _, result in votes])
        self.send_to_all(failure, _VOTE)
        for message in pending:
            message.result()
        return failure


class _PendingMessage:
    def __init__(self, work: _native.Work, record: Any) -> None:
        self._work, self._record = work, record

    def done(self) -> bool:
        return self._work.is_done()

    def result(self) -> Any:
        self._work.wait(None, None)
        return pickle.loads(self._record.tobytes())


def _start(attempt: Callable[[], Any], rank: int) -> Future[tuple[str | None, Any]]:
    """On a thread of its own, since NCCL waits for ever for a rank that has given up."""
    future: Future[tuple[str | None, Any]] = Future()

    def run() -> None:
        try:
            future.set_result((None, attempt()))
        except Exception as error:
            future.set_result(
                (f"NCCL cannot be used on rank {rank}: {error}"[:_MAX_ERROR_LENGTH], None)
            )

    threading.Thread(None, run, "tensorway-nccl-setup", daemon=True).start()
    return future


class BootstrapStore(c10d.Store):
    """The store for NCCL's unique id. A key goes to every rank when it is set."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        super().__init__()
        self._bootstrap: Bootstrap | None = bootstrap
        self._values: dict[str, bytes] = {}
        self._has_ended = False
        """Whether another rank has said that no more keys will come."""

    def close(self, has_failed: bool) -> None:
        """Drops the reference to the group. After a failure, it also ends every wait for a key."""
        bootstrap, self._bootstrap = self._bootstrap, None
        if bootstrap and has_failed and bootstrap.rank == 0:
            bootstrap.send_to_all(None, _KEY)
        elif bootstrap and has_failed and bootstrap.rank == 1:
            bootstrap.send(None, 0, _KEY)  # A rank cannot send to itself.

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value
        if bootstrap := self._bootstrap:
            bootstrap.send_to_all((key, self._values[key]), _KEY)

    def get(self, key: str) -> bytes:
        while key not in self._values:
            bootstrap = None if self._has_ended else self._bootstrap
            if not (entry := bootstrap and bootstrap.irecv(None, _KEY).result()):
                self._has_ended = True
                raise RuntimeError(f"the ranks have stopped setting NCCL up, and lack {key}")
            self._values[entry[0]] = entry[1]
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> "BootstrapStore":
        return self
