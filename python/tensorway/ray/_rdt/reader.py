"""Fetches a value's tensors wherever Ray deserializes it: in `ray.get`, for a task, or on await."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectFetchTimedOutError

from tensorway._compat.ray import hooks, rdt, runtime
from tensorway._errors import DeadlineError, MismatchError
from tensorway._transfer import fetch
from tensorway.ray import _gets
from tensorway.ray._rdt import caller, prefetch, source, targets


@dataclass
class _Incoming:
    object_ref: Any
    data: Any
    ticket: bytes
    count: int
    tensors: list[Any] | None


def _incoming(object_ref: Any, data: Any) -> _Incoming:
    ticket, count = rdt.header_of(data)
    return _Incoming(object_ref, data, ticket, count, None if count else [])


def _fetch(values: list[_Incoming], seconds: float, use_targets: bool) -> None:
    """Fetches what has not arrived, with one request to each source for each target device."""
    ends = time.monotonic() + seconds
    batches: dict[object, list[tuple[_Incoming, list[Any] | None]]] = {}
    bound: dict[bytes, list[Any]] = {}
    for value in values:
        if value.tensors is not None:
            continue
        out, device = targets.find(value.object_ref) if use_targets else (None, None)
        if out is not None:
            if len(out) != value.count:
                raise MismatchError(
                    f"{value.object_ref} has {value.count} tensors, but {len(out)} targets"
                )
            if value.ticket in bound:  # The same ref twice fills its targets once.
                value.tensors = bound[value.ticket]
                continue
            bound[value.ticket] = out
        batches.setdefault(device, []).append((value, out))
    for device, batch in batches.items():
        refs = [source.ref_of(value.ticket) for value, _ in batch]
        outs = [out for _, out in batch]
        left = max(0, ends - time.monotonic())
        try:
            got = fetch(refs, outs if any(outs) else None, left, False, None, device=device)
        except MismatchError as error:
            if any(outs):
                error.args = (f"targets need the shapes and dtypes of a ref's tensors: {error}",)
            raise
        for (value, out), tensors in zip(batch, got, strict=True):
            value.tensors = out or tensors
            if out:
                targets.filled(value.object_ref)


def _read_here(actor: object, ticket: bytes) -> Any:
    return fetch(source.ref_of(ticket), None, None, False, None)


def _fetch_for_get(values: list[_Incoming], get: _gets.Get) -> None:
    limit = prefetch.time_limit()
    given = None if get.timeout is None else get.timeout or _gets.POLL_SECONDS
    seconds = limit if given is None else min(given, limit)
    try:
        for value in values if get.use_object_store else ():
            holder = caller.holder(value.object_ref)
            if value.count and holder is not None and not runtime.is_caller(holder):
                copy = rdt.run_beside_tasks(holder, _read_here, value.ticket, is_slow=True)
                value.tensors = ray.get(copy, timeout=seconds)
        _fetch(values, seconds, use_targets=not get.use_object_store)
    except (DeadlineError, GetTimeoutError) as error:
        if seconds == given:
            raise GetTimeoutError(f"ray.get timed out after {get.timeout}s: {error}") from error
        raise ObjectFetchTimedOutError(values[0].object_ref.hex(), b"", "") from error


def _fetch_for_task(values: list[_Incoming], is_read_only: bool) -> None:
    for value in values:
        if value.tensors is None and is_read_only:
            value.tensors = source.view(value.object_ref.hex(), value.ticket)
        if value.tensors is None:
            value.tensors = prefetch.take(value.ticket)
    _fetch(values, prefetch.time_limit(), use_targets=False)


def _assemble(deserialize: Callable[..., list[Any]], value: _Incoming) -> Any:
    return rdt.join_tensors(deserialize, value.object_ref, value.data, value.tensors)


def _read_for_future(deserialize: Callable[..., list[Any]], value: _Incoming) -> Any:
    _fetch([value], prefetch.time_limit(), use_targets=True)
    return _assemble(deserialize, value)


def _deserialize(
    original: Callable[..., list[Any]],
    worker: Any,
    objects: list[Any],
    object_refs: list[Any],
    rdt_objects: dict[str, list[Any]] | None = None,
) -> list[Any]:
    ours = {
        at: _incoming(object_refs[at], data)
        for at, (data, kind, _) in enumerate(objects)
        if kind and kind.startswith(source.FORMAT)
    }
    if not ours:
        return original(worker, objects, object_refs, rdt_objects)
    deserialize, values = functools.partial(original, worker), list(ours.values())
    is_get = rdt_objects is not None
    if not is_get and len(objects) == 1 and rdt.is_awaited(object_refs[0]):
        return [_gets.Awaited(functools.partial(_read_for_future, deserialize, values[0]))]
    rest = [at for at in range(len(objects)) if at not in ours]
    others = deserialize(
        [objects[at] for at in rest], [object_refs[at] for at in rest], rdt_objects
    )
    if is_get:
        _fetch_for_get(values, _gets.current())
    else:
        _fetch_for_task(values, any(other is source.ReadOnly for other in others))
    remaining = iter(others)
    return [
        _assemble(deserialize, ours[at]) if at in ours else next(remaining)
        for at in range(len(objects))
    ]


def install() -> None:
    _gets.install()
    hooks.wrap("deserialize", _deserialize)
