"""The two ends of a stream. A sender offers buckets of tensors, and readers take each in turn."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from tensorway._errors import DeadlineError, Error, ReleasedError
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._sync.readers import Readers
from tensorway._sync.watch import Deadline, WatchReader, WatchWriter
from tensorway._transfer import put
from tensorway._values import shards
from tensorway._values.places import find_tensors

# This bounds the refs that a stream of tiny tensors holds.
_MAX_IN_BUCKET = 1024


@dataclasses.dataclass
class Bucket:
    number: int
    names: list[Any] = dataclasses.field(default_factory=list)
    refs: list[Ref] = dataclasses.field(default_factory=list)
    """One for each name."""
    is_last: bool = False
    nbytes: int = 0
    announced: list[Hashable] | None = None
    """In the first bucket of a mapping: every name that is to come."""


class BucketSender:
    """Sends once. Readers need only its `ref`."""

    def __init__(self, label: str) -> None:
        self.watch = WatchWriter([], label)
        self.ref = self.watch.ref
        self.readers = Readers(self.ref)

    def send(
        self,
        tensors: Iterable[tuple[Hashable, Any]] | Mapping[Any, Any],
        readers: int,
        size: int,
        timeout: float | None,
        store: Callable[[Any, Any], Ref] | None = None,
    ) -> None:
        """As `Stream.send`, in buckets of `size` bytes.

        If given, `store` makes a copy's ref from each name and tensor, and the caller releases it.
        """
        live, self.readers.expected = [Bucket(0)], readers
        limit = process.node().timeout if timeout is None else timeout

        sent, count = 0, None
        if isinstance(tensors, Mapping):
            live[0].announced, count = list(tensors), len(tensors)

        def publish_bucket(keep: int) -> None:
            """Offers the bucket that was being filled, and waits until only `keep` are on offer."""
            self.watch.write([_unheld(bucket) for bucket in live])
            live.append(Bucket(live[-1].number + 1))
            while len(live) > keep + 1:
                self.readers.wait(live[0].number + 1, limit, needed=bool(live[0].refs))
                done = live.pop(0)
                release([] if store else done.refs)

        try:
            for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
                nbytes = sum(local.nbytes for local in dense(tensor))
                full = live[-1].nbytes + nbytes > size or len(live[-1].refs) == _MAX_IN_BUCKET
                if full and live[-1].refs:
                    publish_bucket(keep=1)
                label, is_lent = f"{self.ref.label} {name}"[:200], nbytes > size and not store
                ref = store(name, tensor) if store else put(tensor, copy=not is_lent, label=label)
                live[-1].refs.append(ref)
                live[-1].names.append(name)
                live[-1].nbytes += nbytes
                del tensor
                sent += 1
                # The end goes with the last tensor, for a reader that asks for no more.
                if is_lent and sent != count:
                    publish_bucket(keep=0)
            last, last.is_last = live[-1], True
            publish_bucket(keep=0)
            self.readers.check(max(last.number + bool(last.refs), 1))
        finally:
            self.watch.close()
            release([] if store else [ref for bucket in live for ref in bucket.refs])


class BucketReader:
    """The sender goes on without it as soon as it is closed, or its process has died."""

    def __init__(self, ref: Ref) -> None:
        self._ref, self._watch = ref, WatchReader(ref)

    def join(self, timeout: float | None) -> None:
        """Tells the sender of this reader ahead of the first bucket."""
        self._watch.read(Deadline(timeout), 0)

    def read(
        self, land: Callable[[Bucket, Deadline], list[Any]], timeout: float | None
    ) -> Iterator[tuple[list[Any], list[Any]]]:
        """Gives each bucket's names, and what `land` has made of it. `timeout` is for each."""
        try:
            for number in itertools.count():
                limit = Deadline(timeout)
                bucket = self._await(number, limit)
                values = land(bucket, limit)
                # If the sender has gone, the next bucket will say so.
                with contextlib.suppress(Error):
                    self._watch.read(limit, number + 1)
                yield bucket.names, values
                if bucket.is_last:
                    return
        finally:
            self.close()

    def close(self) -> None:
        """Another thread may be reading, and then gets a `ReleasedError`."""
        self._watch.close()

    def _await(self, number: int, limit: Deadline) -> Bucket:
        try:
            live: list[Bucket] = self._watch.wait_for(
                lambda live: bool(live) and live[-1].number >= number, "a bucket", limit, number
            )
            if live[0].number <= number:
                return live[number - live[0].number]
        except ReleasedError:
            pass
        except DeadlineError:
            # A reader that gives up before the sender has begun may come back at any time.
            if number == 0:
                with contextlib.suppress(Error):
                    self._watch.read(limit, None)
            raise
        raise ReleasedError(
            f"{self._ref._source} has moved on: its sender has finished or failed, has stopped "
            "waiting for this reader, or has more readers than it was made for"
        )


def release(refs: Iterable[Ref]) -> None:
    """Releases values of this process, in one call."""
    node = process.node()
    node.release([ticket for ref in refs for ticket in ref._tickets], None)
    process.collect_mail(node)


def dense(value: object) -> Iterator[Any]:
    """The local tensors in a value that have a size. `put` or `get` will report a wrong one."""
    for tensor in find_tensors(value).values():
        with contextlib.suppress(ValueError, RuntimeError):
            if (local := shards.split(tensor)[0]).nbytes:
                yield local


def _unheld(bucket: Bucket) -> Bucket:
    return dataclasses.replace(bucket, refs=[ref._unheld() for ref in bucket.refs])
