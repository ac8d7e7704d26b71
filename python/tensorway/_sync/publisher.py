"""The publisher's side of `Versions`: which versions live, and when each is released."""

import dataclasses
import operator
import threading
import weakref

from tensorway import _native
from tensorway._errors import CapacityError, ConfigError
from tensorway._objects import requests
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._sync.watch import WatchWriter
from tensorway._transfer import put


@dataclasses.dataclass
class _Version:
    number: int
    ref: Ref
    is_read: _native.Kept
    """True while it is the latest, and while a reader that has been told of it may still use it."""


class _Announced:
    """Keeps the live versions while the watch does, even if the publisher has been dropped."""

    def __init__(self, refs: list[Ref]) -> None:
        self.refs = refs


class Publisher:
    def __init__(self, keep: int, label: str, delta: bool) -> None:
        self.watch = WatchWriter(None, label)
        self._keep, self._delta, self._lock = keep, delta, threading.Lock()
        self._live: list[_Version] = []
        self._superseded: list[_Version] = []
        """Versions that are no longer kept, and that live on for their readers."""

    def publish(self, value: object, version: int | None, copy: bool) -> int:
        with self._lock:
            last = self._live[-1].number if self._live else None
            number = (
                operator.index(version) if version is not None else 0 if last is None else last + 1
            )
            if last is not None and number <= last:
                raise ConfigError(f"version is {number}, but {last} has been published already")
            ref = value if isinstance(value, Ref) else self._put(value, number, copy)
            older = [each.ref for each in self._live[max(len(self._live) + 1 - self._keep, 0) :]]
            announced = _Announced([*older, ref])
            weakref.finalize(announced, _reap_soon, weakref.ref(self)).atexit = False
            is_read = self.watch.write((number, ref._unheld()), announced)
            self._live.append(_Version(number, ref, is_read))
            ended, self._live = self._live[: -self._keep], self._live[-self._keep :]
            self._superseded += ended
            self._reap()
            # The owner of a lent version is free to write it now, whoever is still reading.
            read = [each for each in ended if each.is_read]
            requests.send(process.node().recall, _only_in(read, self._live))
        return number

    def _put(self, value: object, number: int, copy: bool) -> Ref:
        """If memory is short, it releases superseded versions, and their readers start again."""
        base = self._live[-1].ref if self._delta and self._live else None
        while True:
            try:
                return put(value, copy=copy, label=f"{self.watch.ref.label} {number}", base=base)
            except CapacityError:
                if not self._superseded:
                    raise
                self._release([self._superseded.pop(0)])

    def reap(self) -> None:
        with self._lock:
            self._reap()

    def _reap(self) -> None:
        # A version that is being read now may have lost its last reader by the next line.
        read = [each for each in self._superseded if each.is_read]
        numbers = {each.number for each in read}
        unread = [each for each in self._superseded if each.number not in numbers]
        self._superseded = read
        self._release(unread)

    def _release(self, versions: list[_Version]) -> None:
        requests.send(process.node().release, _only_in(versions, self._live + self._superseded))

    def close(self) -> None:
        with self._lock:
            self.watch.close()
            versions, self._live, self._superseded = self._live + self._superseded, [], []
            self._release(versions)

    @property
    def has_unread_versions(self) -> bool:
        return any(not each.is_read for each in self._superseded)


def _only_in(versions: list[_Version], others: list[_Version]) -> list[_native.Ticket]:
    """The tickets that `others` do not share. Frozen layers may be in several versions."""
    if not versions:
        return []
    needed = {ticket for each in others for ticket in each.ref._tickets}
    return [ticket for each in versions for ticket in each.ref._tickets if ticket not in needed]


def _reap_soon(weak: "weakref.ref[Publisher]") -> None:
    """This runs as a finalizer, perhaps in a thread that holds the publisher's lock."""
    if (publisher := weak()) and publisher.has_unread_versions:
        threading.Thread(target=publisher.reap, name="tensorway-versions", daemon=True).start()
