"""Runs a get of merged values again, without a source that has failed it."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorway import _native
from tensorway._errors import DeadlineError, Error, PeerLostError, UnreachableError
from tensorway._runtime import process

_T = TypeVar("_T")

_MAX_SLOW = 3
"""When this many sources have been slow, the cause is more likely the network or this process."""


class Failover:
    """What the attempts at one get have learnt. The core reads it too."""

    def __init__(self, avoided: set[bytes]) -> None:
        self.avoided = avoided
        """Sources that are asked only for what no other has."""
        self.lost: set[bytes] = set()
        """The avoided sources that are dead or unreachable, and so are never asked again."""
        self.hasty = True
        """Whether to give up early on any other source that does not answer."""
        self.needs_every_key = False
        """Whether a source that is avoided must be asked for the keys that only it has."""
        self.culprit: bytes | None = None
        """Set by the core, if a source has failed the latest attempt."""


class MissingMetadataError(Exception):
    """An attempt needs the metadata of a source that it has not asked."""

    def __init__(self, source_id: bytes) -> None:
        self.source_id = source_id


def metadata_sources(
    merged: _native.Merged, failover: Failover
) -> tuple[dict[int, _native.Ticket], bytes | None]:
    """The sources to ask what `merged` holds, by number, and the id of one whose keys they lack."""
    best = merged.describers(failover)
    passed = failover.lost if failover.needs_every_key else failover.avoided
    asked = {source: ticket for source, ticket in best if ticket.source_id not in passed}
    missing = [ticket.source_id for _, ticket in best if ticket.source_id in passed]
    if not asked:
        raise MissingMetadataError(missing[0])
    return asked, missing[0] if missing else None


def run_with_failover(
    attempt: Callable[[Failover, float | None], _T],
    remembered: Sequence[set[bytes]],
    timeout: float | None,
) -> _T:
    """Each attempt starts afresh, so no result has bytes of two replicas that may differ.

    `remembered` has what earlier gets of each merged value have avoided, and is added to.
    """
    ends = time.monotonic() + (process.node().timeout if timeout is None else timeout)
    failover, causes = Failover(set().union(*remembered)), dict[bytes, Error]()
    touched, slow = False, 0
    while True:
        failover.culprit = None
        try:
            return attempt(failover, timeout)
        except MissingMetadataError as missing:
            if failover.needs_every_key:
                raise _mark_touched(causes.pop(missing.source_id), touched) from None
            failover.needs_every_key = True
        except Error as error:
            culprit, touched = failover.culprit, touched or error.out_touched
            if culprit is not None and culprit in causes:
                raise _mark_touched(causes.pop(culprit), touched) from None
            is_lost = isinstance(error, PeerLostError | UnreachableError)
            is_slow = isinstance(error, DeadlineError) and failover.hasty
            if culprit is None or not (is_lost or is_slow) or time.monotonic() >= ends:
                _mark_touched(error, touched)
                raise
            for avoided in (failover.avoided, *remembered):
                avoided.add(culprit)
            if is_lost:
                failover.lost.add(culprit)
                # The traceback is dropped, since it would keep the attempt's buffers alive.
                causes[culprit] = error.with_traceback(None)
            slow += is_slow
            failover.hasty = slow < _MAX_SLOW
        timeout = max(ends - time.monotonic(), 0)


def _mark_touched(error: Error, touched: bool) -> Error:
    if touched and not error.out_touched:
        message = error.args[0].removesuffix("; the output is untouched")
        error.out_touched, error.args = True, (f"{message}; the output was partly written",)
    return error
