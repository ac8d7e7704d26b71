"""What ranks say to each other while they set NCCL up.

These are tagged messages, since the group's collectives stand still behind the call that needs it.
"""

import math
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch._C._distributed_c10d import Store

from tensorway import _native
from tensorway._collective.operands import ReservedTag

_VOTE, _KEY = ReservedTag(-(2**63)), ReservedTag(-(2**63) + 1)
_RECORD = 4096
_MAX_WORDS = 600
_NAP = 0.002


class Post:
    """The call that is waiting limits the time of all this."""

    def __init__(
        self, group: _native.Group, rank: int, size: int, has_failed: Callable[[], bool]
    ) -> None:
        self._group, self.rank, self.size, self._has_failed = group, rank, size, has_failed

    def send(self, item: object, to: int, tag: int) -> None:
        record = np.frombuffer(pickle.dumps(item).ljust(_RECORD), np.uint8)
        if len(record) > _RECORD:
            raise RuntimeError(f"torch wants {len(record)} bytes passed on, which is too many")
        self._group.call("send", None, record, tag, to, False, math.inf)

    def expect(self, sender: int | None, tag: int) -> "_Letter":
        record = np.empty(_RECORD, np.uint8)
        return _Letter(self._group.call("recv", None, record, tag, sender, True, math.inf), record)

    def tell_all(self, item: object, tag: int) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self.send(item, rank, tag)

    def vote(self, attempt: Callable[[], Any], judge: Callable[[list[Any]], str | None]) -> Any:
        """Gives every rank the same complaint, if any: what `attempt` raises on some rank, or what
        `judge` makes of all results. One rank's error ends the wait for the others' attempts."""
        own = _start(attempt, self.rank)
        if self.rank:
            verdict = self.expect(0, _VOTE)
            while not (own.done() or verdict.done()):
                time.sleep(_NAP)
            self.send(own.result() if own.done() else (None, None), 0, _VOTE)
            return verdict.result()
        letters = [self.expect(rank, _VOTE) for rank in range(1, self.size)]
        ballots: list[Future[Any] | _Letter] = [own, *letters]
        while True:
            votes = [ballot.result() for ballot in ballots if ballot.done()]
            complaint = next((complaint for complaint, _ in votes if complaint), None)
            if complaint or len(votes) == self.size:
                break
            if self._has_failed():
                raise RuntimeError("the group has failed")
            time.sleep(_NAP)
        complaint = complaint or judge([result for _, result in votes])
        self.tell_all(complaint, _VOTE)
        for letter in letters:
            letter.result()
        return complaint


class _Letter:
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
            future.set_result((f"NCCL cannot be used on rank {rank}: {error}"[:_MAX_WORDS], None))

    threading.Thread(None, run, "tensorway-nccl-setup", daemon=True).start()
    return future


class PostStore(Store):
    """What torch passes NCCL's unique id through. A key goes to every rank when it is set."""

    def __init__(self, post: Post) -> None:
        super().__init__()
        self._post: Post | None = post
        self._values: dict[str, bytes] = {}

    def close(self, has_failed: bool) -> None:
        """Lets go of the group. After a failure, it also ends other ranks' waits."""
        post, self._post = self._post, None
        if post and has_failed and post.rank == 0:
            post.tell_all(None, _KEY)

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value
        if post := self._post:
            post.tell_all((key, self._values[key]), _KEY)

    def get(self, key: str) -> bytes:
        while key not in self._values:
            entry = (post := self._post) and post.expect(None, _KEY).result()
            if not entry:
                self._post = None
                raise RuntimeError(f"the ranks have stopped setting NCCL up, and lack {key}")
            self._values[entry[0]] = entry[1]
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> "PostStore":
        return self
