"""Every private name of Ray's that groups and collectives lean on.

Each package checks its own share on import, so a Ray that has changed its compiled graphs leaves
collectives on refs working, and the other way round.
"""

import importlib
import sys
import weakref
from typing import Any

import ray

from tensorway._errors import ConfigError

_KV = "ray.experimental.internal_kv"
_NAMESPACE = "tensorway"
_COMPILED = "ray.dag.compiled_dag_node"

# "module:object", then a dot and an attribute, or a slash and a name that the function's code
# must use. The last is how attributes of instances are checked without making any.
_SHARED = (f"{_KV}:_internal_kv_put", f"{_KV}:_internal_kv_get", f"{_KV}:_internal_kv_del")
_NEEDS = {
    "collective": (
        *_SHARED,
        "ray.actor:ActorHandle.__init__/_ray_enable_tensor_transport",
        "ray._private.worker:Worker.rdt_manager",
        "ray.experimental.rdt.rdt_manager:RDTManager.get_rdt_metadata",
        "ray.experimental.rdt.rdt_manager:RDTMeta.src_actor",
    ),
    "dag": (
        *_SHARED,
        "ray.actor:ActorHandle.__init__/_ray_dag_bind_index",
        "ray.dag:DAGNode._find_root",
        "ray.dag:ClassMethodNode._get_actor_handle",
        "ray.dag:CollectiveOutputNode",
        "ray.dag.collective_node:_CollectiveOperation.execute",
        "ray.dag.collective_node:_CollectiveOperation.get_communicator",
        "ray.dag.constants:BIND_INDEX_KEY",
        "ray.dag.constants:COLLECTIVE_OPERATION_KEY",
        "ray.dag.constants:PARENT_CLASS_NODE_KEY",
        f"{_COMPILED}:do_exec_tasks/tasks",
        f"{_COMPILED}:do_profile_tasks/tasks",
        f"{_COMPILED}:ExecutableTask._compute/collective_op",
        f"{_COMPILED}:ExecutableTask._read/input_reader",
        "ray.experimental.channel:ReaderInterface.get_num_reads",
        "ray.experimental.channel:ChannelContext.__init__/communicators",
        "ray.experimental.channel:ChannelContext.__init__/communicator_handles",
        "ray.experimental.channel:CompositeChannel.release_buffer",
        "ray.experimental.channel.cpu_communicator:CPUCommunicator",
        "ray.experimental.channel.shared_memory_channel:SharedMemoryType",
    ),
}


def require(package: str) -> None:
    for need in _NEEDS[package]:
        try:
            _find(need)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"tensorway.ray.{package} does not support Ray {ray.__version__}, which lacks "
                f"{need.replace(':', '.').replace('/', ': ')}; it was made for Ray 2.61, and the "
                "rest of Tensorway works without it"
            ) from error


def _find(need: str) -> Any:
    module, _, rest = need.partition(":")
    path, _, used = rest.partition("/")
    found: Any = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    if used and used not in (*found.__code__.co_names, *found.__code__.co_varnames):
        raise AttributeError(used)
    return found


def set_key(key: str, value: bytes) -> None:
    _find(f"{_KV}:_internal_kv_put")(key, value, namespace=_NAMESPACE)


def get_key(key: str) -> bytes | None:
    value: bytes | None = _find(f"{_KV}:_internal_kv_get")(key, namespace=_NAMESPACE)
    return value


def delete_key(key: str) -> None:
    _find(f"{_KV}:_internal_kv_del")(key, namespace=_NAMESPACE)


def can_return_direct(actor: Any) -> bool:
    return bool(actor._ray_enable_tensor_transport)


def holder(ref: Any) -> Any:
    """The actor that keeps a ref's tensors under Ray Direct Transport, if one does."""
    noted = ray._private.worker.global_worker.rdt_manager.get_rdt_metadata(ref.hex())
    source = noted and noted.src_actor
    return source if isinstance(source, ray.actor.ActorHandle) else None


def is_caller(actor: Any) -> bool:
    """Whether this process is that actor."""
    context = ray.get_runtime_context()
    is_actor = context.worker.mode != ray.SCRIPT_MODE and context.get_actor_id() is not None
    return bool(is_actor and context.current_actor == actor)


def actor_of(node: Any) -> Any:
    return node._get_actor_handle()


def input_of(node: Any) -> Any:
    """The `InputNode` of a node's graph."""
    return node._find_root()


def operation_base() -> Any:
    """Ray schedules all ranks of one of these together, and calls its `execute` on each."""
    return _find("ray.dag.collective_node:_CollectiveOperation")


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
        if frame.f_globals.get("__name__") == _COMPILED:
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
