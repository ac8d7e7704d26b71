"""Gives older releases of Ray the behaviour of later ones that Tensorway relies on."""

import functools
import threading
from collections.abc import Callable, Container
from typing import Any

from tensorway._compat import find
from tensorway._compat.ray import hooks


def mend_manager(transports: Container[str]) -> None:
    """Call it once, with the names of our transports."""
    if hooks.is_before("2.58"):
        early = _EarlyResults()
        hooks.wrap("note result", early.note_result)
        hooks.wrap("note ref", early.note_ref)
    if hooks.is_before("2.59"):
        hooks.wrap("note put", functools.partial(_note_put, transports))


class _EarlyResults:
    """A task's reply can overtake the thread that has submitted it and has yet to note its ref.

    Ray would drop the reply's metadata, and then never free the value.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, Callable[[], None]] = {}

    def note_result(
        self, original: Callable[..., None], manager: Any, obj_id: str, metadata: Any
    ) -> None:
        note = functools.partial(original, manager, obj_id, metadata)
        with self._lock:
            if manager.get_rdt_metadata(obj_id) is None:
                self._waiting[obj_id] = note
                return
        note()

    def note_ref(self, original: Callable[..., None], manager: Any, obj_id: str, info: Any) -> None:
        with self._lock:
            original(manager, obj_id, info)
            note = self._waiting.pop(obj_id, None)
        if note:
            note()


def _note_put(
    transports: Container[str],
    original: Callable[..., None],
    manager: Any,
    ref: Any,
    transport: str,
    tensors: list[Any],
) -> None:
    """Ray would refuse a direct `ray.put` from a driver or a task, for lack of an actor."""
    if transport in transports and find("ray._private.worker:global_worker").actor_id.is_nil():
        metadata = manager.rdt_store.add_object_primary(ref.hex(), tensors, transport)
        manager.add_rdt_ref(ref, None, transport, metadata)
    else:
        original(manager, ref, transport, tensors)


def register_collective_backend(name: str, group: Callable[[int, int, str], Any]) -> None:
    """Ray 2.55 has no registry of backends, and makes only groups of its own two kinds."""
    if not hooks.is_before("2.56"):
        find("ray.util.collective:register_collective_backend")(name, group)
        return

    def create(
        original: Callable[..., Any],
        manager: Any,
        backend: str,
        world_size: int,
        rank: int,
        group_name: str,
        gloo_timeout: int,
    ) -> Any:
        if backend.upper() != name:
            return original(manager, backend, world_size, rank, group_name, gloo_timeout)
        manager._name_group_map[group_name] = made = group(world_size, rank, group_name)
        return made

    hooks.wrap("create group", create)
    setattr(find("ray.util.collective.types:Backend"), name, name)
