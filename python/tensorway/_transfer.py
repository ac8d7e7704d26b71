"""Putting and getting values."""

import contextlib
import functools
import operator
import os
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

from tensorway import _native
from tensorway._devices import placement
from tensorway._errors import CapacityError, ConfigError, MismatchError
from tensorway._objects import requests
from tensorway._objects.holds import Hold
from tensorway._plan.unpack import unpack
from tensorway._reading import Value, out_names, read
from tensorway._ref import Ref, as_refs
from tensorway._runtime import executor, process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._values import guards
from tensorway._values.casts import cast_of, float32_buffers
from tensorway._values.pack import Buffers, Packed, pack_as


class Options(TypedDict, total=False):
    """The keywords of :func:`get`."""

    timeout: Seconds | None
    done: bool
    device: object
    dtype: object
    relay: bool
    delta: bool


def put(
    value: object,
    *,
    copy: bool = True,
    readers: int | None = None,
    ttl: Seconds | None = None,
    label: str | None = None,
    dtype: object = None,
    base: Ref | None = None,
) -> Ref:
    """Holds a value in this process and serves it to anyone with the ref.

        ref = tw.put(model.state_dict(), readers=2, ttl=60, label="step 7")

    It is freed when it is released, or when nobody has a ref to it any more: see :class:`Ref`.

    Args:
        value: A tensor, an array, or any picklable value that holds them.
        copy: If false, the tensors are lent, and may not be written until the release. Otherwise
            those on a device are copied there, on the current stream, or to the host if it is full.
        readers: Releases the value once this many readers are done.
        ttl: Releases the value after this many seconds.
        label: A name for errors and :func:`stats`.
        dtype: As for :func:`get`. The value holds its tensors in this dtype, and ranks that put
            shards with the same one can be merged.
        base: The ref of an earlier version that this process has put and still holds, or a merge
            of it. The put notes which elements differ from that, for ``get(delta=True)``.

    Raises:
        TypeError: Part of the value cannot be sent. The message names its place.
        CapacityError: The pool has no room for the copy.
    """
    return hold(value, copy, readers=readers, ttl=ttl, label=label, dtype=dtype, base=base)


def hold(
    value: object,
    copy: bool,
    *,
    always_copy: bool = False,
    readers: int | None = None,
    ttl: Seconds | None = None,
    label: str | None = None,
    dtype: object = None,
    base: Ref | None = None,
) -> Ref:
    """`put`, for callers that may want every reader to copy the value rather than map it."""
    if readers is not None and operator.index(readers) < 1:
        raise ConfigError(f"readers is {readers}, but must be at least 1")
    if not isinstance(base, Ref | None):
        raise TypeError(f"base must be a Ref or None, not {type(base).__name__}")
    node, ttl, owner = process.node(), seconds("ttl", ttl), None
    (meta, memory, keep), buffers = _pack(value, cast_of(dtype), copy, has_base=base is not None)
    try:
        owner = node.put(
            meta,
            memory,
            keep,
            casts=buffers.casts,
            base=None if base is None else (base._tickets, float32_buffers(buffers.table.specs)),
            guards=None if copy else guards.of(keep),
            device_copies=buffers.snapshot,
            always_copy=always_copy,
            readers=readers,
            ttl=ttl,
            label=label,
        )
        process.collect_mail(node)
        return Ref(Value(ticket := owner.ticket, (Hold(ticket, owner),)))
    except BaseException:
        # The traceback of a Ctrl-C would keep the owner alive.
        if owner is not None:
            node.release([owner.ticket], None)
        raise


def _pack(value: object, dtype: str | None, copy: bool, has_base: bool) -> tuple[Packed, Buffers]:
    """Copies tensors on devices there. Where there is no room, the core copies them to the host.

    It also does so for a value that has a base, since it makes patches from host memory.
    """
    # Leaving the handler drops the copies that have been made so far.
    with contextlib.suppress(CapacityError):
        if copy and not has_base:
            return pack_as(value, dtype, lend=False, snapshot=True, compact=True)
    return pack_as(value, dtype, lend=not copy, snapshot=False, compact=True)


@overload
def get(refs: Ref, *, out: object = None, **options: Unpack[Options]) -> Any: ...
@overload
def get(
    refs: Sequence[Ref], *, out: Sequence[object] | None = None, **options: Unpack[Options]
) -> list[Any]: ...
def get(
    refs: Ref | Sequence[Ref],
    *,
    out: object = None,
    timeout: Seconds | None = None,
    done: bool = False,
    device: object = None,
    dtype: object = None,
    relay: bool = False,
    delta: bool = False,
) -> Any:
    """Gets a value, or a list of them in one batch, from any process on any host.

        weights = tw.get(ref)
        tw.get(ref, out=model.state_dict(), done=True)

    Args:
        refs: A ref or a list of refs.
        out: Tensors to land in, in the same structure as the value; for a list of refs, a list of
            those, or of ``None``. A DTensor or :class:`Shard` gets just its own part. All is
            checked before the first write.
        timeout: The seconds that the whole get may take. By default, the setting of that name.
        done: Counts this reader as finished once it has the value, like :meth:`Ref.done`.
        device: Where the torch tensors are to land that ``out`` has no place for, as in ``"cpu"``
            or ``"cuda:1"``. By default, on the current device of the type that each was on.
        dtype: ``float32``, ``bfloat16`` or ``float16``, by name or as torch's or numpy's. The
            value's tensors of those three types are converted to it on their way, or to the type
            of their ``out`` if that is another of the three. The scales of FP8 tensors are
            converted only to the type of an ``out``.
        relay: Takes the bytes from other readers that want the same ones just now, and passes them
            on, so that the source sends them about once.
        delta: Moves only the elements that differ from the value's ``base``, which ``out`` should
            hold. Each block is checked by its hash, and is fetched whole if that is wrong.

    Returns:
        The value, which is the caller's own. With ``out``, it holds the tensors of ``out``.

    Raises:
        Error: Its ``out_touched`` says whether ``out`` may have been written.
    """
    return fetch(
        refs,
        out,
        seconds("timeout", timeout),
        done,
        None,
        device=device,
        dtype=dtype,
        relay=relay,
        delta=delta,
    )


@overload
async def get_async(refs: Ref, *, out: object = None, **options: Unpack[Options]) -> Any: ...
@overload
async def get_async(
    refs: Sequence[Ref], *, out: Sequence[object] | None = None, **options: Unpack[Options]
) -> list[Any]: ...
async def get_async(
    refs: Ref | Sequence[Ref],
    *,
    out: object = None,
    timeout: Seconds | None = None,
    done: bool = False,
    device: object = None,
    dtype: object = None,
    relay: bool = False,
    delta: bool = False,
) -> Any:
    """Like :func:`get`, without blocking the event loop.

    If it is cancelled, nothing writes ``out`` once the ``CancelledError`` has come out of it.
    """
    limit = seconds("timeout", timeout)
    listed = as_refs(refs, "get takes a Ref or a list of them")
    distinct = {ref._value: ref for ref in listed}.values()
    value = await executor.run(
        lambda left, cancel: fetch(
            refs, out, left, False, cancel, device=device, dtype=dtype, relay=relay, delta=delta
        ),
        process.node().timeout if limit is None else limit,
        sources=[ticket for ref in distinct for ticket in ref._tickets],
    )
    if done:
        count_reader(refs)
    return value


def count_reader(refs: Ref | Sequence[Ref]) -> None:
    """What ``done=True`` does once the value is whole.

    It neither fails nor awaits, so nothing can come between the count and the caller's having the
    value. Parts of one value count once together.
    """
    listed = [refs] if isinstance(refs, Ref) else refs
    tickets = [ref._whole for ref in listed if ref._whole is not None]
    shared = {ref._source: ref for ref in listed if ref._whole is None}
    tickets += dict.fromkeys(ticket for ref in shared.values() for ticket in ref._tickets)
    requests.send(functools.partial(process.node().done, os.urandom(16)), tickets)


def fetch(
    refs: Ref | Sequence[Ref],
    out: object,
    timeout: float | None,
    done: bool,
    cancel: _native.Cancel | None,
    names: Sequence[str] = (),
    /,
    *,
    device: object = None,
    dtype: object = None,
    relay: bool = False,
    delta: bool = False,
) -> Any:
    """`get`, for callers that may need to stop it, or have `names` for the entries of `out`."""
    node, single = process.node(), isinstance(refs, Ref)
    listed = [refs] if isinstance(refs, Ref) else as_refs(refs, "get takes a Ref or a list of them")
    tickets = [ref._whole for ref in listed if ref._whole is not None]
    plain = out is None and device is None and dtype is None and not relay
    if plain and len(tickets) == len(listed) and (got := node.get(tickets, None, timeout, cancel)):
        values = [unpack(*value) for value in got]
    else:
        sources = [(ref._value, ref._path) for ref in listed]
        names = names or (["out"] * len(listed) if single or out is None else out_names(sources))
        outs = list(zip(names, [out] if single else _one_each(out, len(listed)), strict=True))
        with placement.use_device(device):
            values = read(sources, outs, cast_of(dtype), relay, timeout, cancel, delta)
    if done:
        count_reader(listed)
    process.collect_mail(node)
    return values[0] if single else values


def _one_each(outs: object, count: int) -> Sequence[object]:
    if outs is None:
        return [None] * count
    if not isinstance(outs, Sequence) or len(outs) != count:
        raise MismatchError(f"out must be a list of {count}, with an entry for each ref")
    return outs
