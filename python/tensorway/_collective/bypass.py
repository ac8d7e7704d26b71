"""Hands collectives on CUDA tensors to NCCL, where every rank has a GPU of its own.

The group still compares the ranks' calls, keeps their order and watches for failures. When every
rank has offered a call, the group stands still, and a thread here has NCCL carry it out.
"""

import atexit
import collections
import contextlib
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from tensorway import _native
from tensorway._errors import CapacityError, Error

if TYPE_CHECKING:
    from tensorway._collective.nccl.link import Link
    from tensorway._collective.nccl.plan import Plan

# A thread with no call to follow ends after this many seconds.
_LINGER = 5.0
# How many seconds a failed call waits for NCCL to let go of its tensors.
_PATIENCE = 10.0


class Bypass:
    """One for each group. It imports nothing until a call has a tensor on a device."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size, self._pid = rank, size, os.getpid()
        self._link: Link | None = None
        self._offers: collections.deque[Offer] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._group: _native.Group | None = None

    def plan(self, kind: str, out: Any, tensor: Any, op: Any, root: Any) -> "Plan | None":
        """`None` if the call is to be staged. The group has read the arguments already."""
        if self._size == 1 or self._is_closed or (self._link and self._link.refusal):
            return None
        from tensorway._collective.nccl import link, plan

        found = plan.make(kind, out, tensor, op, root, self._rank, self._size)
        with self._changed:
            if found and not self._link:
                self._link = link.Link(self._rank, self._size, found.device)
                _in_use.add(self)
                weakref.finalize(self, _close_link, self._link, self._pid).atexit = False
        return found if found and self._link and self._link.device == found.device else None

    def follow(
        self, group: _native.Group, work: _native.Work, plan: "Plan", in_background: bool
    ) -> "Offer | None":
        assert self._link is not None
        self._group, offer = group, Offer(group, work, plan, self._link)
        with self._changed:
            self._offers.append(offer)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(None, self._run, "tensorway-nccl", daemon=True)
                self._thread.start()
        if in_background:
            return offer
        try:
            offer.wait(None, None)
        except BaseException:
            if not offer.is_done():
                group.abort("it was interrupted")
                with contextlib.suppress(Error):
                    offer.wait(None, None)
            raise
        return None

    def _run(self) -> None:
        while offer := self._next():
            offer.take_turn()
            del offer

    def _next(self) -> "Offer | None":
        with self._changed:
            self._changed.wait_for(lambda: self._offers or self._is_closed, _LINGER)
            if self._offers:
                return self._offers.popleft()
            self._thread = None
            return None

    def close(self) -> None:
        if self._link is None or self._pid != os.getpid():
            return
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify()
        self._link.close()
        if thread and thread is not threading.current_thread():
            thread.join(_PATIENCE)

    def leave(self) -> None:
        """Closes the group first, which ends any call that is within NCCL."""
        if self._group and self._pid == os.getpid():
            self._group.close()
        self.close()


class Offer:
    """Stands for a `_native.Work`, and fails only once NCCL has stopped."""

    def __init__(
        self, group: _native.Group, work: _native.Work, plan: "Plan", link: "Link"
    ) -> None:
        self._work, self._link = work, link
        self._needs: tuple[_native.Group, Plan] | None = group, plan
        self._is_in_turn = threading.Lock()
        self._lacks_memory = False

    def take_turn(self) -> None:
        assert self._needs is not None
        (group, plan), self._needs = self._needs, None
        if not self._work.wait_for_turn():
            return
        try:
            with self._is_in_turn:
                self._link.carry_out(plan, group, self._work.is_done)
                # So that the tensors are let go of by the time that the caller goes on.
                del plan
        except Exception as error:
            self._lacks_memory = isinstance(error, sys.modules["torch"].OutOfMemoryError)
            group.abort(f"NCCL failed: {error}")
            self._link.abort()
        else:
            self._work.end_turn(self._link.refusal)

    def is_done(self) -> bool:
        return self._work.is_done() and not self._is_in_turn.locked()

    def wait(self, timeout: float | None, cancel: _native.Cancel | None) -> int | None:
        try:
            return self._work.wait(timeout, cancel)
        except BaseException as error:
            if self._work.is_done() and self._has_failed():
                # The thread may be stuck within NCCL, waiting for a rank that has died.
                self._link.abort()
                if self._is_in_turn.acquire(timeout=_PATIENCE):
                    self._is_in_turn.release()
            if self._lacks_memory and isinstance(error, Error):
                full = CapacityError(*error.args)
                full.out_touched = error.out_touched
                raise full from None
            raise

    def _has_failed(self) -> bool:
        try:
            self._work.wait(0, None)
        except Error:
            return True
        return False


def _close_link(link: "Link", pid: int) -> None:
    if pid == os.getpid():
        link.close()


_in_use: weakref.WeakSet[Bypass] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Python ends a daemon thread where it stands, and inside torch that aborts the process."""
    for bypass in list(_in_use):
        bypass.leave()
