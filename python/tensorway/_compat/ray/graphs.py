"""The internals of Ray's compiled graphs."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tensorway._compat import find
from tensorway._compat.ray.hooks import wrap
from tensorway._errors import ConfigError


def actor_of(node: Any) -> Any:
    return node._get_actor_handle()


def input_of(node: Any) -> Any:
    """The `InputNode` of a node's graph."""
    return node._find_root()


def operation_base() -> Any:
    """Ray schedules all ranks of one of these together, and calls its `execute` on each."""
    return find("ray.dag.collective_node:_CollectiveOperation")


def collective_node(name: str, node: Any, operation: Any) -> Any:
    """The node that runs `operation` on the output of `node`, in the same actor."""
    from ray.dag import CollectiveOutputNode, constants

    actor = actor_of(node)
    details = {
        constants.PARENT_CLASS_NODE_KEY: actor,
        constants.BIND_INDEX_KEY: actor._ray_dag_bind_index,
        constants.COLLECTIVE_OPERATION_KEY: operation,
    }
    actor._ray_dag_bind_index += 1
    return CollectiveOutputNode(name, (node,), {}, {}, details)


def forget_with(operation: Any) -> None:
    """Ray keeps a communicator's actor handles for ever, and so the actors could never exit."""
    from ray.experimental.channel import ChannelContext

    handles, hint = ChannelContext.get_current().communicator_handles, operation.type_hint
    weakref.finalize(operation, lambda: handles.pop(hint.communicator_id, None))


def forget_in_actor(key: str) -> None:
    """The same, for the copy that Ray has given to an actor."""
    from ray.experimental.channel import ChannelContext

    known = ChannelContext.get_current().communicators
    for name, communicator in list(known.items()):
        if getattr(communicator, "_key", None) == key:
            known.pop(name, None)


_running = threading.local()
_places = weakref.WeakKeyDictionary[Any, int]()
"""For each task of a collective, its place among those that share its communicator."""


@functools.cache
def track_tasks() -> None:
    """Ray does not tell a communicator which task calls it, so this notes that as tasks run."""
    wrap("prepare task", _prepare)
    wrap("compute task", _compute)


def _prepare(prepare: Callable[..., None], task: Any, *args: Any, **kwargs: Any) -> None:
    """Ray prepares an actor's tasks in order, and gives each compiled graph new ids."""
    if task.collective_op is not None:
        ours = task.collective_op.type_hint.communicator_id
        before = (other.collective_op.type_hint.communicator_id for other in list(_places))
        _places[task] = sum(theirs == ours for theirs in before)
    prepare(task, *args, **kwargs)


def _compute(compute: Callable[..., bool], task: Any, *args: Any, **kwargs: Any) -> bool:
    _running.task = task
    try:
        return compute(task, *args, **kwargs)
    finally:
        _running.task = None


def running_task() -> Any:
    """The task of a compiled graph's collective that this thread is in."""
    if (task := getattr(_running, "task", None)) not in _places:
        raise ConfigError("a Communicator works only within a compiled graph")
    return task


def position(task: Any) -> tuple[int, int]:
    """A task's execution, and its place among the collectives that share its communicator."""
    return task.input_reader.get_num_reads(), _places[task]
