"""Lists the private names of Ray that each feature needs, checks them, and wraps functions.

Each feature checks only its own names, so a Ray that has changed its compiled graphs leaves the
transports working, and the other way round.
"""

import functools
from collections.abc import Callable
from typing import Any

import ray

from tensorway._compat import find, is_older, require_names
from tensorway._errors import ConfigError

KV = "ray.experimental.internal_kv"
_TASK = "ray.dag.compiled_dag_node:ExecutableTask"
_WORKER = "ray._private.worker"
_CONTEXT = "ray._private.serialization:SerializationContext"
_MANAGER = "ray.experimental.rdt.rdt_manager:RDTManager"
_STORE = "ray.experimental.rdt.rdt_store:RDTStore"
HOOKS = "ray._private.runtime_env.setup_hook"
STATE = "ray._private.state:state"
RECORDS = "ray.core.generated.gcs_pb2"
SHUTDOWN_LOCK = f"{_WORKER}:_connect_or_shutdown_lock"


# The functions that `wrap` replaces: those of the transport, and then the others.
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
    "shut down": f"{_MANAGER}.shutdown",
}
_OTHERS_WRAPPED = {
    "connect": f"{_WORKER}:connect",
    "connect client": "ray.client_builder:ClientBuilder.connect",
    "serialize value": f"{_CONTEXT}.serialize",
    "prepare task": f"{_TASK}.prepare",
    "compute task": f"{_TASK}._compute",
    # Only some releases have these, or need them wrapped.
    "set target device": f"{_MANAGER}.set_target_device_for_ref",
    "note ref": f"{_MANAGER}.set_rdt_metadata",
    "note result": f"{_MANAGER}.set_tensor_transport_metadata_and_trigger_queued_operations",
    "note put": f"{_MANAGER}.put_object",
    "create group": "ray.util.collective.collective:GroupManager.create_collective_group",
}

# `_compat.find` says how these are written.
_SHARED = (f"{KV}:_internal_kv_put", f"{KV}:_internal_kv_get", f"{KV}:_internal_kv_del")
_TRANSPORT = (
    SHUTDOWN_LOCK,
    *_WRAPPED.values(),
    f"{_CONTEXT}.serialize_rdt_objects/_serialize_to_msgpack",
    f"{_CONTEXT}._serialize_to_pickle5",
    f"{_WORKER}:Worker.rdt_manager",
    f"{_WORKER}:Worker.current_task_id",
    f"{_WORKER}:Worker.current_task_name",
    f"{_WORKER}:Worker.get_serialization_context",
    f"{_WORKER}:Worker.get_objects/use_object_store",
    f"{_CONTEXT}.deserialize_objects/rdt_objects",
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
        f"{HOOKS}:load_and_execute_setup_hook",
        "ray._private.function_manager:FunctionActorManager.get_execution_info",
        "ray._private.function_manager:FunctionActorManager.load_actor_class",
        f"{HOOKS}:export_setup_func_module/WORKER_PROCESS_SETUP_HOOK_ENV_VAR",
    ),
    "status": (
        f"{STATE}._connect_and_get_accessor",
        *(f"ray._raylet:GlobalStateAccessor.get_{of}_table" for of in ("actor", "job", "worker")),
        *(f"{RECORDS}:{of}TableData" for of in ("Actor", "Job", "Worker")),
    ),
    "objects": (
        *(_WRAPPED[name] for name in ("get", "deserialize", "set future", "find function")),
        *(_OTHERS_WRAPPED[name] for name in ("connect client", "serialize value")),
        f"{_CONTEXT}._serialize_to_pickle5/get_and_clear_contained_object_refs",
        f"{_CONTEXT}._serialize_to_pickle5/set_in_band_serialization",
        f"{_CONTEXT}._serialize_to_pickle5/set_out_of_band_serialization",
        f"{_WORKER}:Worker.deserialize_objects/rdt_objects",
        "ray._private.state:state.get_system_config",
        "ray._private.function_manager:FunctionActorManager._make_actor_method_executor/method",
        "ray._private.state:state.get_actor_info",
        "ray._raylet:CoreWorker.add_object_out_of_scope_callback",
        "ray._raylet:CoreWorker.current_actor_is_asyncio",
        "ray._raylet:CoreWorker.get_current_task_function_name",
        "ray._raylet:CoreWorker.get_actor_name",
        "ray._raylet:CoreWorker.get_owner_address",
        "ray._private.serialization:_object_ref_deserializer/tensor_transport",
        "ray._raylet:MessagePackSerializedObject.contained_object_refs",
        "ray._raylet:Pickle5SerializedObject",
        "ray._raylet:Pickle5Writer",
        "ray._raylet:split_buffer",
        "ray._raylet:unpack_pickle5_buffers",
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
        f"{_TASK}.prepare",
        f"{_TASK}._compute/collective_op",
        f"{_TASK}._read/input_reader",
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
    names = {
        "transport": "Tensorway's transport",
        "status": "tensorway status",
        "objects": "Carrying ordinary objects",
    }
    name = names.get(feature, f"tensorway.ray.{feature}")
    if feature == "objects" and is_before("2.57"):
        raise ConfigError(
            f"carrying ordinary objects needs Ray 2.57 or later, which reports when an object has "
            f"gone, and this is {ray.__version__}; run: pip install 'ray>=2.57'"
        )
    require_names(name, f"Ray {ray.__version__}", "Ray 2.55 to 2.61", _NEEDS[feature])


def is_before(release: str) -> bool:
    return is_older(ray.__version__, release)


def supports(feature: str) -> bool:
    try:
        require(feature)
    except ConfigError:
        return False
    return True


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Makes Ray call `wrapper` in place of one of its functions, with that function first."""
    module, _, path = (_WRAPPED | _OTHERS_WRAPPED)[name].partition(":")
    kind, _, attribute = path.rpartition(".")
    owner = find(f"{module}:{kind}")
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
    reducers = find("ray.cloudpickle:CloudPickler").dispatch
    if ray.ObjectRef in reducers:
        reducers[ray.ObjectRef] = functools.partial(wrapper, reducers[ray.ObjectRef])
