"""Every private name of Ray's that Tensorway's transports, set-up and collectives lean on.

Each feature checks its own share, so a Ray that has changed its compiled graphs leaves the
transports working, and the other way round.
"""

import functools
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from tensorway._errors import ConfigError

_KV = "ray.experimental.internal_kv"
_NAMESPACE = "tensorway"
_COMPILED = "ray.dag.compiled_dag_node"
_WORKER = "ray._private.worker"
_CONTEXT = "ray._private.serialization:SerializationContext"
_MANAGER = "ray.experimental.rdt.rdt_manager:RDTManager"
_STORE = "ray.experimental.rdt.rdt_store:RDTStore"
_HOOKS = "ray._private.runtime_env.setup_hook"

EXPORTED_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
"""The variable in which Ray hands a setup hook to workers."""

# The functions that `wrap` replaces.
_WRAPPED = {
    "serialize": f"{_CONTEXT}.serialize_rdt_objects",
    "register reducer": f"{_CONTEXT}._register_cloudpickle_reducer",
    "hold": f"{_STORE}.add_object_primary",
    "wait until freed": f"{_STORE}.wait_tensor_freed",
    "find function": "ray._private.function_manager:FunctionActorManager.get_execution_info",
    "get": f"{_WORKER}:Worker.get_objects",
    "deserialize": f"{_WORKER}:Worker.deserialize_objects",
    "set future": "ray._raylet:_set_future_helper",
    "call": "ray.actor:ActorHandle._actor_method_call",
    "is managed": f"{_MANAGER}.is_managed_object",
    "transfer": f"{_MANAGER}.trigger_out_of_band_tensor_transfer",
    "free": f"{_MANAGER}.free_object_primary_copy",
    "set targets": f"{_MANAGER}.set_target_buffers_for_ref",
    "set target device": f"{_MANAGER}.set_target_device_for_ref",
    "shut down": f"{_MANAGER}.shutdown",
    "connect": f"{_WORKER}:connect",
}

# "module:object", then a dot and an attribute, or a slash and a name that the function's code
# must use. The last is how attributes of instances are checked without making any.
_SHARED = (f"{_KV}:_internal_kv_put", f"{_KV}:_internal_kv_get", f"{_KV}:_internal_kv_del")
_TRANSPORT = (
    *(path for name, path in _WRAPPED.items() if name != "connect"),
    f"{_CONTEXT}.serialize_rdt_objects/_serialize_to_msgpack",
    f"{_CONTEXT}._serialize_to_pickle5",
    f"{_WORKER}:Worker.rdt_manager",
    f"{_WORKER}:Worker.current_task_id",
    f"{_WORKER}:Worker.current_task_name",
    f"{_WORKER}:Worker.get_serialization_context",
    f"{_WORKER}:Worker.get_objects/use_object_store",
    f"{_WORKER}:Worker.deserialize_objects/rdt_objects",
    f"{_MANAGER}.__init__/_lock",
    f"{_MANAGER}.__init__/_managed_rdt_metadata",
    f"{_MANAGER}.__init__/_queued_transfers",
    f"{_MANAGER}.wait_until_custom_transports_registered",
    "ray.experimental.rdt.rdt_manager:RDTMeta.src_actor",
    "ray.experimental.rdt.rdt_manager:RDTMeta.tensor_transport_backend",
    "ray.experimental.rdt.rdt_manager:RDTMeta.tensor_transport_meta",
    "ray._private.function_manager:FunctionActorManager._make_actor_method_executor/method",
    "ray._private.ray_constants:OBJECT_METADATA_TYPE_PYTHON",
    "ray._private.ray_constants:RDT_FETCH_FAIL_TIMEOUT_SECONDS",
    "ray._raylet:CoreWorker.add_object_out_of_scope_callback",
    "ray._raylet:CoreWorker.current_actor_is_asyncio",
    "ray._raylet:CoreWorker.get_all_reference_counts",
    "ray._raylet:MessagePackSerializedObject.total_bytes",
    "ray._raylet:MessagePackSerializer",
    "ray._raylet:ObjectRef.tensor_transport",
    "ray._raylet:split_buffer",
    "ray.actor:ActorHandle.__init__/_ray_allow_out_of_order_execution",
    "ray.actor:ActorHandle.__init__/_ray_enable_tensor_transport",
    "ray.actor:ActorHandle.__init__/_ray_function_descriptor",
    "ray.actor:ActorHandle.__init__/_ray_method_name_to_tensor_transport",
    "ray.actor:ActorHandle.__init__/_ray_weak_ref",
)
_NEEDS = {
    "transport": _TRANSPORT,
    "enable": (
        f"{_WORKER}:connect/job_config",
        f"{_HOOKS}:load_and_execute_setup_hook",
        f"{_HOOKS}:export_setup_func_module/WORKER_PROCESS_SETUP_HOOK_ENV_VAR",
    ),
    "collective": (*_SHARED, *_TRANSPORT),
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


@functools.cache
def require(feature: str) -> None:
    name = "Tensorway's transport" if feature == "transport" else f"tensorway.ray.{feature}"
    for need in _NEEDS[feature]:
        try:
            _find(need)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"{name} does not support Ray {ray.__version__}, which lacks "
                f"{need.replace(':', '.').replace('/', ': ')}; it was made for Ray 2.61, and the "
                "rest of Tensorway works without it"
            ) from error


def supports(feature: str) -> bool:
    try:
        require(feature)
    except ConfigError:
        return False
    return True


def _find(need: str) -> Any:
    module, _, rest = need.partition(":")
    path, _, used = rest.partition("/")
    found: Any = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    if used:
        code = inspect.unwrap(found).__code__
        if used not in (*code.co_names, *code.co_varnames):
            raise AttributeError(used)
    return found


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Makes Ray call `wrapper` in place of one of its functions, with that function first."""
    module, _, path = _WRAPPED[name].partition(":")
    kind, _, attribute = path.rpartition(".")
    owner = _find(f"{module}:{kind}") if kind else importlib.import_module(module)
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, attribute, wrapped)


def wrap_ref_reducer(wrapper: Callable[..., Any]) -> None:
    """The same for the pickling of an `ObjectRef`, which Ray sets up anew for each job."""

    def register(original: Callable[..., None], context: Any, kind: type, reducer: Any) -> None:
        is_ref = kind is ray.ObjectRef
        original(context, kind, functools.partial(wrapper, reducer) if is_ref else reducer)

    wrap("register reducer", register)
    reducers = _find("ray.cloudpickle:CloudPickler").dispatch
    if ray.ObjectRef in reducers:
        reducers[ray.ObjectRef] = functools.partial(wrapper, reducers[ray.ObjectRef])


def _worker() -> Any:
    return ray._private.worker.global_worker


def create_manager() -> None:
    """Ray creates it on first use, with no lock. If a new actor's two threads each create one, its
    first receive lands in the one and its task waits on the other until Ray's timeout."""
    _ = _worker().rdt_manager


def run_setup_hook(hook: str) -> None:
    """Runs a hook that is given by its path, or by the key under which Ray has exported it."""
    if failure := _find(f"{_HOOKS}:load_and_execute_setup_hook")(hook):
        raise RuntimeError(failure)


def serialization_context() -> Any:
    return _worker().get_serialization_context()


_raylet: Any = ray._raylet
SerializedObject: Any = getattr(_raylet, "MessagePackSerializedObject", object)


class _PickleOnly:
    """A serialization context that leaves out the msgpack layer, which `compose` adds."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _serialize_to_msgpack(self, value: Any) -> Any:
        kind = ray._private.ray_constants.OBJECT_METADATA_TYPE_PYTHON
        return self._context._serialize_to_pickle5(kind, [value])


def split_tensors(context: Any, value: Any, transport: str) -> tuple[Any, list[Any]]:
    """Ray's pickle of a value without its tensors, and the tensors."""
    split = inspect.unwrap(type(context).serialize_rdt_objects)
    rest, tensors = split(_PickleOnly(context), value, transport)
    return rest, tensors


def compose(serialized: Any, kind: bytes, header: list[Any], rest: Any, *refs: Any) -> None:
    """Makes a `SerializedObject` hold a header that can be read without unpickling the rest.

    Ray counts `refs` as contained in the object.
    """
    packed = _raylet.MessagePackSerializer.dumps([header, object()], lambda _: 0)
    SerializedObject.__init__(serialized, kind, packed, list(refs), rest)


def make_sentinel(when_dropped: Callable[[], None]) -> Any:
    """An empty object. Ray calls back once no live process or object has a ref to it."""
    sentinel = ray.put(b"")
    _worker().core_worker.add_object_out_of_scope_callback(sentinel, lambda _: when_dropped())
    return sentinel


def header_of(data: Any) -> list[Any]:
    packed, _ = _raylet.split_buffer(data)
    header: list[Any] = _raylet.MessagePackSerializer.loads(packed, lambda _: None)[0]
    return header


def join_tensors(deserialize: Callable[..., list[Any]], ref: Any, data: Any, tensors: Any) -> Any:
    """The value that `compose` was given, or the error that Ray makes of a failure to unpickle."""
    kind = ray._private.ray_constants.OBJECT_METADATA_TYPE_PYTHON
    (result,) = deserialize([(data, kind, None)], [ref], {ref.hex(): tensors})
    return result[1] if isinstance(result, list) else result


def transport_of(ref: Any) -> str | None:
    transport: str | None = ref.tensor_transport()
    return transport


def is_awaited(ref: Any) -> bool:
    """Whether Ray deserializes for a future. It then makes a ref out of the id alone, while a
    task's argument has an owner or a transport, or else no id."""
    return not (ref.is_nil() or ref.owner_address() or ref.tensor_transport())


def fetch_timeout() -> float:
    seconds: float = ray._private.ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS
    return seconds


class TransportInfo(NamedTuple):
    """What the owner of a direct ref knows about it."""

    holder: Any
    """The actor that holds its tensors, or None if this process does and is no actor."""
    transport: str
    metadata: Any
    """None until the value exists."""


def transport_info(obj_id: str) -> TransportInfo | None:
    noted = _worker().rdt_manager._managed_rdt_metadata.get(obj_id)
    if noted is None:
        return None
    holder = noted.src_actor if isinstance(noted.src_actor, ray.actor.ActorHandle) else None
    return TransportInfo(holder, noted.tensor_transport_backend, noted.tensor_transport_meta)


def drop_transport_info(obj_id: str) -> None:
    manager = _worker().rdt_manager
    with manager._lock:
        manager._managed_rdt_metadata.pop(obj_id, None)


def queue_transfer(actor: Any, obj_id: str) -> bool:
    """If this process awaits the value, has Ray call "transfer" once it exists."""
    manager = _worker().rdt_manager
    with manager._lock:
        info = transport_info(obj_id)
        if is_queued := info is not None and info.metadata is None:
            manager._queued_transfers[obj_id].append(actor)
    return is_queued


def await_registration(actor: Any) -> None:
    """Ray registers this process's transports in the actor, in case that lacks the worker hook."""
    _worker().rdt_manager.wait_until_custom_transports_registered(actor)


def run_beside_tasks(
    actor: Any, function: Callable[..., Any], *args: Any, is_slow: bool = False
) -> Any:
    """Runs `function(instance, *args)` on one of the two threads that RDT adds to an actor.

    Transfers and compiled graphs can occupy the first, so what never blocks goes to the second.
    """
    group = "_ray_system" if is_slow else "_ray_system_error"
    return actor.__ray_call__.options(concurrency_group=group).remote(function, *args)


def live_ids() -> set[str]:
    """The ids of all objects that this process still has a ref to."""
    return set(map(os.fsdecode, _worker().core_worker.get_all_reference_counts()))


def is_weak(actor: Any) -> bool:
    """Whether a handle does not keep its actor alive."""
    return bool(actor._ray_weak_ref)


def may_not_know(actor: Any, method: str, transport: str | None) -> bool:
    """Whether the actor could be async, and its method does not declare this transport."""
    declared = actor._ray_method_name_to_tensor_transport.get(method)
    return bool(actor._ray_allow_out_of_order_execution and declared != transport)


def default_task_name(actor: Any, method: str) -> str:
    return f"{actor._ray_function_descriptor[method].class_name}.{method}"


def is_async_method(function: Any) -> bool:
    """Whether Ray is about to run this function as a method of an async actor."""
    return hasattr(function, "method") and _worker().core_worker.current_actor_is_asyncio()


def declared_transport(function: Any) -> str:
    return getattr(function.method, "__ray_tensor_transport__", "")


def task_name() -> str:
    return _worker().current_task_name or ""


def id_of_result() -> str:
    """The id of the running task's first result."""
    return f"{_worker().current_task_id.hex()}01000000"


def set_key(key: str, value: bytes) -> None:
    _find(f"{_KV}:_internal_kv_put")(key, value, namespace=_NAMESPACE)


def get_key(key: str) -> bytes | None:
    value: bytes | None = _find(f"{_KV}:_internal_kv_get")(key, namespace=_NAMESPACE)
    return value


def delete_key(key: str) -> None:
    _find(f"{_KV}:_internal_kv_del")(key, namespace=_NAMESPACE)


def can_return_direct(actor: Any) -> bool:
    return bool(actor._ray_enable_tensor_transport)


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
