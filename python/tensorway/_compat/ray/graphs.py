"""The internals of Ray's compiled graphs."""

import sys
import weakref
from typing import Any

from tensorway._compat import find
from tensorway._compat.ray.hooks import COMPILED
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


def running_task() -> tuple[Any, list[Any]]:
    """The task of a compiled graph that this thread is in, and all of this actor's."""
    frame: Any = sys._getframe(1)
    task = None
    while frame is not None:
        if frame.f_globals.get("__name__") == COMPILED:
            if frame.f_code.co_name == "_compute":
                task = frame.f_locals["self"]
            elif frame.f_code.co_name in ("do_exec_tasks", "do_profile_tasks"):
                return task, frame.f_locals["tasks"]
        frame = frame.f_back
    raise ConfigError("a Communicator works only within a compiled graph")


def position(task: Any, tasks: list[Any]) -> tuple[int, int]:
    """A task's execution, and its place among the collectives that share its communicator."""
    ours = task.collective_op.type_hint.communicator_id
    before = (other.collective_op for other in tasks[: tasks.index(task)])
    place = sum(op is not None and op.type_hint.communicator_id == ours for op in before)
    return task.input_reader.get_num_reads(), place
