"""Named tensors that cross a few at a time."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, final

import numpy as np

from tensorway import _native
from tensorway._compat.torch import impl_address
from tensorway._errors import ConfigError, DeadlineError, Error, MismatchError, ReleasedError
from tensorway._plan.output import listed
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._sync.readers import Readers
from tensorway._sync.watch import Deadline, WatchReader, WatchWriter, is_writable
from tensorway._transfer import fetch, put
from tensorway._values import shards
from tensorway._values.casts import cast_of, is_fp8, names_a_scale
from tensorway._values.places import find_tensors

# This bounds the refs that a stream of tiny tensors holds.
_MAX_IN_BUCKET = 1024


@dataclasses.dataclass
class _Bucket:
    number: int
    names: list[Hashable] = dataclasses.field(default_factory=list)
    refs: list[Ref] = dataclasses.field(default_factory=list)
    """One for each name."""
    is_last: bool = False
    nbytes: int = 0
    announced: list[Hashable] | None = None
    """In the first bucket of a mapping: every name that is to come."""


@final
class Stream:
    """Carries ``(name, tensor)`` pairs once, through two buckets, for a model too big to copy.

    Make it in the sender, and pickle it for the readers::

        stream = tw.Stream(readers=2)
        stream.send((name, p.full_tensor()) for name, p in model.named_parameters())

        model.load_weights(stream.items())        # in each reader, or:
        stream.receive(model.state_dict())

    Args:
        readers: How many read it. A bucket is used again once all have had it.
        bucket: Its size. A larger tensor is lent by itself, and waited for.
        label: A name for errors and :func:`stats`.
    """

    __module__ = "tensorway"

    def __init__(
        self, *, readers: int = 1, bucket: int | str = "128MiB", label: str = "stream"
    ) -> None:
        if operator.index(readers) < 1:
            raise ConfigError(f"readers is {readers}, but must be at least 1")
        if not (size := _native.parse_size(str(bucket))):
            raise ConfigError(f"bucket is {bucket!r}, but must be a size such as '128MiB'")
        self._size = size
        self._watch: WatchWriter | None = WatchWriter([], label)
        self._ref = self._watch.ref
        self._readers = Readers(self._ref, readers)

    def send(
        self,
        tensors: Iterable[tuple[Hashable, Any]] | Mapping[Any, Any],
        *,
        timeout: Seconds | None = None,
    ) -> None:
        """Returns once every reader has every tensor. The iterator may reuse a tensor's memory.

        If a reader dies, fails or is too late, the others still get everything before this raises.

        Raises:
            PeerLostError: A reader died or failed. The message says which, and which have finished.
            DeadlineError: The same, for one that did not read a bucket within `timeout`.
        """
        limit, (writer, self._watch) = seconds("timeout", timeout), (self._watch, None)
        if not is_writable(writer):
            raise ConfigError("a Stream sends once, from the process that made it")
        node, live = process.node(), [_Bucket(0)]
        limit = node.timeout if limit is None else limit

        sent, count = 0, None
        if isinstance(tensors, Mapping):
            live[0].announced, count = list(tensors), len(tensors)

        def publish_bucket(keep: int) -> None:
            """Offers the bucket that was being filled, and waits until only `keep` are on offer."""
            writer.write([_unheld(bucket) for bucket in live])
            live.append(_Bucket(live[-1].number + 1))
            while len(live) > keep + 1:
                self._readers.wait(live[0].number + 1, limit, needed=bool(live[0].refs))
                _release([live.pop(0)])

        try:
            for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
                nbytes = sum(local.nbytes for local in _dense(tensor))
                full = live[-1].nbytes + nbytes > self._size or len(live[-1].refs) == _MAX_IN_BUCKET
                if full and live[-1].refs:
                    publish_bucket(keep=1)
                label, fits = f"{self._ref.label} {name}"[:200], nbytes <= self._size
                live[-1].refs.append(put(tensor, copy=fits, label=label))
                live[-1].names.append(name)
                live[-1].nbytes += nbytes
                del tensor
                sent += 1
                # The end goes with the last tensor, for a reader that asks for no more.
                if not fits and sent != count:
                    publish_bucket(keep=0)
            last, last.is_last = live[-1], True
            publish_bucket(keep=0)
            self._readers.check(max(last.number + bool(last.refs), 1))
        finally:
            writer.close()
            _release(live)

    def items(
        self,
        *,
        timeout: Seconds | None = None,
        device: object = None,
        dtype: object = None,
        relay: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """Gives each name and tensor in turn. The tensors are the caller's own.

        `timeout` is for each bucket. `dtype`, `device` and `relay` are as for :func:`get`.
        """
        options = {"device": device, "dtype": cast_of(dtype), "relay": relay}
        for names, values in self._buckets(None, timeout, options):
            values.reverse()
            for name in names:
                yield name, values.pop()

    def receive(
        self,
        out: Mapping[Any, Any],
        *,
        timeout: Seconds | None = None,
        dtype: object = None,
        relay: bool = False,
    ) -> None:
        """Lands each tensor in the entry of `out` that has its name. Otherwise like :meth:`items`.

        Entries of `out` that are tied need only one of their names. If both come, the later stays.

        Raises:
            MismatchError: A name is not in `out`, or a key of `out` never came. If the sender has a
                mapping, that is known before the first write.
            Error: Its ``out_touched`` says whether `out` may have been written.
        """
        if not isinstance(out, Mapping):
            raise TypeError(f"out must map names to tensors, but is a {type(out).__name__}")
        options = {"dtype": cast_of(dtype), "relay": relay}
        came, touched = set[Hashable](), False
        try:
            for names, _ in self._buckets(out, timeout, options):
                touched = touched or bool(names)
                came.update(names)
            if problems := _left_out(out, came):
                raise MismatchError(listed(problems))
        except Error as error:
            if touched and not error.out_touched:
                error.out_touched = True
                message = error.args[0].removesuffix("; the output is untouched")
                error.args = (f"{message}; the output was partly written",)
            raise

    def _buckets(
        self, out: Mapping[Any, Any] | None, timeout: Seconds | None, options: dict[str, Any]
    ) -> Iterator[tuple[list[Hashable], list[Any]]]:
        reader = WatchReader(self._ref)
        try:
            yield from self._read(reader, out, seconds("timeout", timeout), options)
        finally:
            reader.close()

    def _read(
        self,
        reader: WatchReader,
        out: Mapping[Any, Any] | None,
        timeout: float | None,
        options: dict[str, Any],
    ) -> Iterator[tuple[list[Hashable], list[Any]]]:
        has_fp8 = False
        for number in itertools.count():
            limit = Deadline(timeout)
            bucket = self._await(reader, number, limit)
            names = bucket.names
            outs: list[object] | None = None
            if out is not None:
                coming = names if bucket.announced is None else bucket.announced
                problems = [f"out[{name!r}] is missing" for name in coming if name not in out]
                problems += [
                    f"out[{name!r}] is None"
                    for name, ref in zip(names, bucket.refs, strict=False)
                    if ref.nbytes and out.get(name, ...) is None
                ]
                if bucket.announced is not None:
                    problems += _left_out(out, set(coming))
                if problems:
                    raise MismatchError(f"{listed(problems)}; the output is untouched")
                last = {_view(name, out[name]): at for at, name in enumerate(names)}
                outs = [None] * len(bucket.refs)
                for at in last.values():
                    outs[at] = out[names[at]]
            called = [f"out[{name!r}]" for name in names]
            values = fetch(bucket.refs, outs, limit.left, False, None, called, **options)
            if options["dtype"] and out is None:
                # A bucket's value has no names, so the get has cast any scales of FP8 tensors too.
                has_fp8 = has_fp8 or any(is_fp8(getattr(each, "dtype", "")) for each in values)
                if has_fp8 and (scales := [at for at, n in enumerate(names) if names_a_scale(n)]):
                    refs, device = [bucket.refs[at] for at in scales], options["device"]
                    again = fetch(refs, None, limit.left, False, None, device=device)
                    for at, scale in zip(scales, again, strict=True):
                        values[at] = scale
            # If the sender has gone, the next bucket will say so.
            with contextlib.suppress(Error):
                reader.read(limit, number + 1)
            yield names, values
            if bucket.is_last:
                return

    def _await(self, reader: WatchReader, number: int, limit: Deadline) -> _Bucket:
        try:
            live: list[_Bucket] = reader.wait_for(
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
                    reader.read(limit, None)
            raise
        raise ReleasedError(
            f"{self._ref._source} has moved on: its sender has finished or failed, has stopped "
            "waiting for this reader, or has more readers than it was made for"
        )

    def __getstate__(self) -> dict[str, object]:
        return {"_ref": self._ref, "_watch": None}

    def __repr__(self) -> str:
        return f"<tensorway.Stream {self._ref._source}>"


def _unheld(bucket: _Bucket) -> _Bucket:
    return dataclasses.replace(bucket, refs=[ref._unheld() for ref in bucket.refs])


def _release(buckets: list[_Bucket]) -> None:
    node = process.node()
    node.release([t for bucket in buckets for ref in bucket.refs for t in ref._tickets], None)
    process.collect_mail(node)


def _left_out(out: Mapping[Any, Any], names: set[Hashable]) -> list[str]:
    """Names the entries of `out` that tensors of these `names` leave as they were."""
    rest = [key for key in out if key not in names]
    filled = {_view(key, out[key]) for key in out if key in names} if rest else set()
    return [
        f"out[{key!r}] is not in the stream" for key in rest if _view(key, out[key]) not in filled
    ]


def _dense(value: object) -> Iterator[Any]:
    """The local tensors in a value that have a size. `put` or `get` will report a wrong one."""
    for tensor in find_tensors(value).values():
        with contextlib.suppress(ValueError, RuntimeError):
            if (local := shards.split(tensor)[0]).nbytes:
                yield local


def _view(name: Hashable, entry: object) -> Hashable:
    """Equal for entries of ``out`` that are the same memory."""
    views = tuple(
        (local.ctypes.data, local.strides, local.shape, local.dtype)
        if isinstance(local, np.ndarray)
        else (
            impl_address(local.untyped_storage()),
            local.storage_offset(),
            local.stride(),
            local.shape,
        )
        for local in _dense(entry)
    )
    return views or (None, name)
