"""How a stream's sender follows its readers, and goes on without those that fail."""

import time

from tensorway._errors import DeadlineError, Error, PeerLostError
from tensorway._plan.output import listed
from tensorway._ref import Ref
from tensorway._runtime import process

_RETRY_TIME = 5.0
"""How long a reader that has left before taking anything has to start again, or be replaced."""
_STRAGGLER_SHARE = 0.9
"""Stragglers get this share of the timeout, so that the readers ahead of them do not time out."""


class Readers:
    def __init__(self, watch: Ref) -> None:
        self._watch, self.expected = watch, 1
        self.finished = 0
        """How many have had every bucket, once the last has been sent."""
        self.has_raised = False
        """Tells an error about the readers from one that the sender's own tensors raised."""
        self._positions = process.node().track(watch._tickets[0])
        self._known: dict[int, tuple[str, int, bool]] = {}
        """Each reader's name, the buckets that it has had, and whether it is still there."""
        self._late: set[int] = set()
        self._left_at: dict[int, float] = {}
        """When each that has had nothing left. It has one chance to return, not one a bucket."""
        self._absent = 0
        """How many had not come by the time that the sender went on without them."""
        self._timeout = 0.0

    def wait(self, count: int, timeout: float, *, needed: bool = True) -> None:
        """Waits until each reader has had `count` buckets, has failed, or has been left behind.

        Unless the last of those buckets is `needed`, a reader may do without it.
        """
        started, left_at, longest = time.monotonic(), self._left_at, 0.0
        while True:
            polled = enumerate(self._positions.poll(longest))
            self._known = {at: position for at, position in polled if position}
            now, ahead, behind = time.monotonic(), 0, list[int]()
            for at, (_, had, connected) in self._known.items():
                if had >= count:
                    ahead += 1
                elif at not in self._late:
                    may_return = had == 0 and now < left_at.setdefault(at, now) + _RETRY_TIME
                    if connected:
                        left_at.pop(at, None)
                    behind += [at] * (connected or may_return)
            absent = max(self.expected - self._absent - len(self._known), 0)
            if ahead >= self.expected or not (behind or absent):
                break
            left = started + timeout * (_STRAGGLER_SHARE if ahead else 1) - now
            if left <= 0:
                self._late.update(behind)
                self._absent, self._timeout = self._absent + absent, timeout
                break
            is_retrying = any(now < at + _RETRY_TIME for at in left_at.values())
            longest = min(left, 0.5) if is_retrying else left
        if needed and not ahead:
            raise self._error(count)

    def check(self, count: int) -> None:
        """Raises unless as many readers as were expected have had `count` buckets."""
        self.finished = sum(had >= count for _, had, _ in self._known.values())
        if self.finished < self.expected:
            raise self._error(count)

    def _error(self, count: int) -> Error:
        finished = sorted(name for name, had, _ in self._known.values() if had >= count)
        failed = {at: known[:2] for at, known in self._known.items() if known[1] < count}
        problems = [
            f"{name} {'timed out' if at in self._late else 'died or failed'} at bucket {had}"
            for at, (name, had) in failed.items()
        ]
        if (absent := self.expected - len(self._known)) > 0:
            problems.append(f"{absent} never came")
        timed_out = absent > 0 or not self._late.isdisjoint(failed)
        self.has_raised = True
        return (DeadlineError if timed_out else PeerLostError)(
            f"send of {self._watch._source}: "
            + f"timed out after {self._timeout:g}s; " * timed_out
            + f"{listed(problems)}; {len(finished)} of {self.expected} readers have finished"
            + f": {listed(finished)}" * bool(finished)
        )
