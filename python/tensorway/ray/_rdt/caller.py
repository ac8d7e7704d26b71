"""Wraps what Ray does with our refs themselves: passing, lending and freeing them."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import ray

from tensorway._compat.ray import hooks, rdt
from tensorway.ray._rdt import prefetch, source, targets

_MOST_BORROWED = 1024

# The holder and the ticket of the latest borrowed refs. Ray does not tell a borrower when a ref has
# gone, and these only save time, so the oldest are dropped.
_borrowed: OrderedDict[str, tuple[Any, bytes]] = OrderedDict()


def _is_ours(info: Any) -> bool:
    return info is not None and info.transport in source.COPIES


def _origin(ref: Any) -> tuple[Any, bytes]:
    """The actor that holds a ref's tensors, and their ticket, as far as they are known here."""
    if info := rdt.transport_info(ref.hex()):
        return info.holder, getattr(info.metadata, "ticket", b"")
    return _borrowed.get(ref.hex(), (None, b""))


def holder(ref: Any) -> Any:
    """The actor that keeps a ref's tensors under Ray Direct Transport, if one is known to."""
    return _origin(ref)[0]


def _is_managed(original: Callable[..., bool], manager: Any, obj_id: str) -> bool:
    """Ray then passes our refs like ordinary ones: it pushes nothing, and nests them unfinished."""
    return original(manager, obj_id) and not _is_ours(rdt.transport_info(obj_id))


def _hint(actor: Any, held_by: Any, ticket: bytes) -> None:
    # An actor has nothing to gain from copying its own value early.
    if ticket and held_by != actor and source.ref_of(ticket).nbytes >= prefetch.SMALLEST:
        rdt.run_beside_tasks(actor, prefetch.hint, ticket)


def _call(original: Callable[..., Any], actor: Any, method: str, *rest: Any, **call: Any) -> Any:
    for arg in itertools.chain(call.get("args") or (), (call.get("kwargs") or {}).values()):
        if (
            isinstance(arg, ray.ObjectRef)
            and rdt.transport_of(arg) in source.COPIES
            and rdt.can_return_direct(actor)
        ):
            rdt.await_registration(actor)
            if not rdt.queue_transfer(actor, arg.hex()):
                _hint(actor, *_origin(arg))
    transport = call.get("tensor_transport")
    if transport in source.SNAPSHOT_SUFFIXES and rdt.may_not_know(actor, method, transport):
        name = call.get("name") or rdt.default_task_name(actor, method)
        call["name"] = name + source.SNAPSHOT_SUFFIXES[transport]
    return original(actor, method, *rest, **call)


def _transfer(original: Callable[..., None], manager: Any, actor: Any, obj_id: str) -> None:
    """Ray calls this for a queued transfer, once the value exists."""
    info = rdt.transport_info(obj_id)
    if info is None:  # The ref has just been freed.
        return
    if _is_ours(info):
        _hint(actor, info.holder, info.metadata.ticket)
    else:
        original(manager, actor, obj_id)


def _free(original: Callable[..., None], manager: Any, obj_id: str) -> None:
    info = rdt.transport_info(obj_id)
    if info is None or not _is_ours(info):
        original(manager, obj_id)
        return
    rdt.drop_transport_info(obj_id)
    targets.forget(obj_id)
    # An actor that has called `ray.put` need not have the threads of RDT.
    if info.holder is None or source.holds(obj_id):
        source.free(None, obj_id)
    elif info.metadata.ticket and ray.is_initialized():
        rdt.run_beside_tasks(info.holder, source.free, obj_id)


def _reduce(original: Callable[[Any], Any], ref: Any) -> Any:
    reduced = original(ref)
    if rdt.transport_of(ref) not in source.COPIES:
        return reduced
    held_by, ticket = _origin(ref)
    # A borrower that cached a counted handle would keep the actor alive after the ref has gone.
    is_weak = held_by is not None and rdt.is_weak(held_by)
    return _borrow, (*reduced, held_by if is_weak else None, ticket)


def _borrow(make: Callable[..., Any], args: tuple[Any, ...], held_by: Any, ticket: bytes) -> Any:
    """Unpickling this also installs the wrappers in a process that lacks the worker hook."""
    ref = make(*args)
    if ticket:
        _borrowed[ref.hex()] = held_by, ticket
        with contextlib.suppress(KeyError):
            while len(_borrowed) > _MOST_BORROWED:
                _borrowed.popitem(last=False)
    return ref


def _shut_down(original: Callable[..., None], manager: Any) -> None:
    """The ids of a new cluster can repeat those of the last."""
    _borrowed.clear()
    original(manager)


def install() -> None:
    hooks.wrap("is managed", _is_managed)
    hooks.wrap("call", _call)
    hooks.wrap("transfer", _transfer)
    hooks.wrap("free", _free)
    hooks.wrap("shut down", _shut_down)
    hooks.wrap_ref_reducer(_reduce)
