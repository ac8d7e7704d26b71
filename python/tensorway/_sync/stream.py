"""Named tensors that cross a few at a time."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, final

import numpy as np

from tensorway import _native
from tensorway._compat.torch import impl_address
from tensorway._errors import ConfigError, Error, MismatchError
from tensorway._plan.output import listed
from tensorway._runtime.settings import Seconds, seconds
from tensorway._sync.buckets import Bucket, BucketReader, BucketSender, dense
from tensorway._sync.watch import Deadline, is_writable
from tensorway._transfer import fetch
from tensorway._values.casts import cast_of, names_a_scale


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
        self._size, self._readers = size, readers
        self._sender: BucketSender | None = BucketSender(label)
        self._ref = self._sender.ref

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
        limit, (sender, self._sender) = seconds("timeout", timeout), (self._sender, None)
        if sender is None or not is_writable(sender.watch):
            raise ConfigError("a Stream sends once, from the process that made it")
        sender.send(tensors, self._readers, self._size, limit)

    def items(
        self,
        *,
        timeout: Seconds | None = None,
        device: object = None,
        dtype: object = None,
        relay: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """Gives each name and tensor in turn. The tensors are the caller's own.

        `timeout` is for each bucket. `dtype`, `device` and `relay` are as for :func:`get`,
        but a tensor that is named as a scale is never cast, since its FP8 tensor may come later.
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
        def land(bucket: Bucket, limit: Deadline) -> list[Any]:
            names = bucket.names
            outs: list[object] | None = None
            if out is None and options["dtype"]:
                return _cast_all_but_scales(bucket, limit, options)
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
            values: list[Any] = fetch(bucket.refs, outs, limit.left, False, None, called, **options)
            return values

        return BucketReader(self._ref).read(land, seconds("timeout", timeout))

    def __getstate__(self) -> dict[str, object]:
        return {"_ref": self._ref, "_sender": None}

    def __repr__(self) -> str:
        return f"<tensorway.Stream {self._ref._source}>"


def _cast_all_but_scales(bucket: Bucket, limit: Deadline, options: dict[str, Any]) -> list[Any]:
    """A bucket's values have no names, so one get could not tell the scales from the rest."""
    values: dict[int, Any] = {}
    for are_scales, dtype in (False, options["dtype"]), (True, None):
        if chosen := [at for at, n in enumerate(bucket.names) if names_a_scale(n) == are_scales]:
            refs = [bucket.refs[at] for at in chosen]
            wanted: dict[str, Any] = options | {"dtype": dtype}
            got = fetch(refs, None, limit.left, False, None, **wanted)
            values.update(zip(chosen, got, strict=True))
    return [values[at] for at in range(len(values))]


def _left_out(out: Mapping[Any, Any], names: set[Hashable]) -> list[str]:
    """Names the entries of `out` that tensors of these `names` leave as they were."""
    rest = [key for key in out if key not in names]
    filled = {_view(key, out[key]) for key in out if key in names} if rest else set()
    return [
        f"out[{key!r}] is not in the stream" for key in rest if _view(key, out[key]) not in filled
    ]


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
        for local in dense(entry)
    )
    return views or (None, name)
