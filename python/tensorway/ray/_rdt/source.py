"""Puts the tensors of a returned value, and holds them until Ray frees its ref."""

import functools
import inspect
import itertools
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.experimental import TensorTransportMetadata

from tensorway import _native
from tensorway._compat.ray import hooks, pickling, rdt
from tensorway._plan.unpack import unpack
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._transfer import hold

COPIES = {"TENSORWAY": True, "TENSORWAY_COPY": True, "TENSORWAY_LEND": False}
"""Each transport as Ray spells it, and whether it takes a snapshot."""

FORMAT = b"TENSORWAY value; call tensorway.ray.enable() before ray.init to read it"
"""The type of our objects in Ray. A process without the wrappers prints it in its error."""

SNAPSHOT_SUFFIXES = {name: f" [{name.lower()}]" for name, copies in COPIES.items() if copies}
"""Each ends the name of a task whose transport was chosen by ``options``."""

_SENTINEL_BYTES = 1 << 20
"""A sentinel costs a `ray.put`, which would be much of the time of a smaller hop."""


@dataclass
class Metadata(TensorTransportMetadata):
    """What the owner of a ref learns. `ticket` is empty if the value has no tensor."""

    ticket: bytes = field(kw_only=True)


@dataclass(frozen=True)
class Unshared:
    """Return this around a value that nothing will write again, and it needs no snapshot."""

    value: Any


class ReadOnly:
    """Pass this class to a task that writes none of its arguments, and it may get them uncopied."""


@dataclass(frozen=True)
class _Held:
    ref: Ref
    ticket: bytes
    tensors: list[Any]
    """Those that are served where they are, if any."""
    is_unshared: bool


# A task that is retried puts a second value under the same id.
_held: dict[str, list[_Held]] = {}
_freed = threading.Condition()
_numbers = itertools.count(1)


def _label(obj_id: str) -> str:
    return f"ObjectRef({obj_id})"


class _Outgoing(rdt.SerializedObject):  # type: ignore[misc]
    """A serialized value whose tensors are put as soon as Ray reveals its id or needs its bytes."""

    def __init__(self, context: Any, value: Any, transport: str) -> None:
        self._is_unshared = isinstance(value, Unshared)
        value = value.value if self._is_unshared else value
        self._rest, self._tensors = rdt.split_tensors(context, value, transport)
        self._copy, self._is_put = COPIES[transport], False
        self.always_copy = transport == "TENSORWAY_COPY"
        self.held: _Held | None = None
        rdt.compose(self, FORMAT, [b"", 0], self._rest)

    def put(self, label: str, result_id: str | None = None) -> None:
        tensors = self._tensors
        if tensors and not self._is_put:
            ref = hold(tensors, self._copy, always_copy=self.always_copy, label=label)
            ticket = ref._tickets[0].to_bytes()
            self.held = _Held(ref, ticket, [] if self._copy else tensors, self._is_unshared)
            sentinels = []
            if result_id is not None and ref.nbytes >= _SENTINEL_BYTES:
                # Ray tells an actor to free a result only if the caller is still alive to do so.
                drop = functools.partial(_free_one, result_id, ticket)
                sentinels.append(pickling.make_sentinel(drop))
            rdt.compose(self, FORMAT, [ticket, len(tensors)], self._rest, *sentinels)
        self._tensors, self._is_put = [], True

    @property
    def total_bytes(self) -> int:
        if not self._is_put:  # `ray.put` writes its object before that has an id.
            self.put(f"ray.put {next(_numbers)}")
        size: int = super().total_bytes
        return size


@dataclass(frozen=True)
class _Returned:
    """The result of an async actor's method, with the snapshot that was taken as it returned."""

    value: Any
    outgoing: _Outgoing

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.value]),)


def _serialize(original: Callable[..., Any], context: Any, value: Any, transport: str) -> Any:
    if isinstance(value, _Returned):
        if COPIES.get(transport):
            return value.outgoing, [value.outgoing]
        value = value.value
    if transport not in COPIES or isinstance(value, ray.exceptions.RayError):
        return original(context, value, transport)
    outgoing = _Outgoing(context, value, transport)
    return outgoing, [outgoing]


def _hold(
    original: Callable[..., Any], store: Any, obj_id: str, tensors: list[Any], transport: str
) -> Any:
    """Ray's own store is left out, since it would keep the original tensors alive."""
    if transport not in COPIES:
        return original(store, obj_id, tensors, transport)
    held = None
    for outgoing in tensors:
        outgoing.put(_label(obj_id), obj_id)
        held = outgoing.held
    if held is None:
        return Metadata([], ticket=b"")
    with _freed:
        _held[obj_id] = [*_held.get(obj_id, ()), held]
    if held.ref.label != _label(obj_id):
        process.node().relabel(held.ref._tickets[0], _label(obj_id))
    return Metadata([], ticket=held.ticket)


def holds(obj_id: str) -> bool:
    return obj_id in _held


def free(actor: object, obj_id: str) -> None:
    """It waits for nobody, so it may run on Ray's own threads."""
    for held in _held.get(obj_id, ()):
        _free_one(obj_id, held.ticket)


def _free_one(obj_id: str, ticket: bytes) -> None:
    ref_of(ticket).release()
    with _freed:
        if others := [held for held in _held.get(obj_id, ()) if held.ticket != ticket]:
            _held[obj_id] = others
        else:
            _held.pop(obj_id, None)
        _freed.notify_all()


def _shut_down(original: Callable[..., None], manager: Any) -> None:
    """Ray frees nothing after `ray.shutdown`, and the driver may live on."""
    for obj_id in list(_held):
        free(None, obj_id)
    original(manager)


def ref_of(ticket: bytes) -> Ref:
    return Ref(_native.Ticket.from_bytes(ticket))


def view(obj_id: str, ticket: bytes) -> list[Any] | None:
    """The tensors of a value of this process's where they lie, if they cannot change."""
    held = next((held for held in _held.get(obj_id, ()) if held.ticket == ticket), None)
    if held is None:
        return None
    if held.is_unshared:
        return held.tensors
    found = process.node().view(held.ref._tickets[0])
    if found is None:
        return None
    tensors: list[Any] = unpack(*found)
    # The snapshot has no padding, so after a tensor of another dtype one can be misaligned.
    return None if any(_extent(each).start % each.itemsize for each in tensors) else tensors


def _extent(tensor: Any) -> range:
    """The addresses from a dense tensor's first byte to its last."""
    try:
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        reach = 1 + sum((count - 1) * stride for count, stride in dims) if tensor.numel() else 0
        return range(tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize)
    except (AttributeError, RuntimeError):  # It is sparse or nested, or no torch tensor.
        return range(0)


def _is_lent(tensor: Any) -> bool:
    values = itertools.chain(*list(_held.values()))
    lent = [each for held in values if not held.is_unshared for each in held.tensors]
    ours = _extent(tensor)
    return any(each is tensor for each in lent) or any(
        max(ours.start, theirs.start) < min(ours.stop, theirs.stop) for theirs in map(_extent, lent)
    )


def _wait_tensor_freed(
    original: Callable[..., None], store: Any, tensor: Any, timeout: float | None = None
) -> None:
    """Ray goes by identity, which misses a parameter that was lent through ``state_dict()``."""
    with _freed:
        if not _freed.wait_for(lambda: not _is_lent(tensor), timeout):
            raise TimeoutError(
                f"the tensor is still lent after {timeout}s, and will be until every ObjectRef "
                "to its value has been dropped"
            )
    original(store, tensor, timeout)


@functools.cache
def _with_snapshot(function: Any) -> Any:
    """Ray serializes an async actor's result off the event loop, where other methods may have
    changed the tensors by then. So the snapshot is taken before the method yields the loop."""
    declared = rdt.declared_transport(function)

    def snapshot(value: Any, transport: str) -> Any:
        if isinstance(value, ray.exceptions.RayError):
            return value
        frozen = value if isinstance(value, Unshared) else pickling.CopiedBuffers(value)
        outgoing = _Outgoing(rdt.serialization_context(), frozen, transport)
        obj_id = rdt.id_of_result()
        outgoing.put(_label(obj_id), obj_id)
        return _Returned(value, outgoing)

    async def finish(running: Awaitable[Any], transport: str) -> Any:
        return snapshot(await running, transport)

    @functools.wraps(function)
    def execute(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        name = rdt.task_name()
        chosen = (each for each, suffix in SNAPSHOT_SUFFIXES.items() if name.endswith(suffix))
        if (transport := next(chosen, declared)) not in SNAPSHOT_SUFFIXES:
            return result
        return (finish if inspect.iscoroutine(result) else snapshot)(result, transport)

    return execute


def _find_function(original: Callable[..., Any], *args: Any) -> Any:
    info = original(*args)
    if rdt.is_async_method(info.function):
        return info._replace(function=_with_snapshot(info.function))
    return info


def install() -> None:
    hooks.wrap("serialize", _serialize)
    hooks.wrap("hold", _hold)
    hooks.wrap("shut down", _shut_down)
    hooks.wrap("wait until freed", _wait_tensor_freed)
    hooks.wrap("find function", _find_function)
