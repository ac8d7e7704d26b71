"""Edges whose tensors go by put and get. Ray's channel carries only the ref."""

import contextlib
import uuid
from collections import deque
from typing import Any, TypeVar

from ray.dag import ClassMethodNode, DAGContext, InputAttributeNode, InputNode
from ray.exceptions import RayTaskError
from ray.experimental.channel.common import ChannelInterface, ChannelOutputType
from ray.experimental.channel.shared_memory_channel import SharedMemoryType

from tensorway._errors import DeadlineError, Error
from tensorway._ref import Ref
from tensorway._transfer import get, put
from tensorway.ray._driver_ops.group import as_task_error

_Node = TypeVar("_Node")

# For each edge that this process writes, the values that may still be unread. Ray closes a copy
# of the channel, so they cannot be kept on it.
_unread: dict[str, deque[Ref]] = {}


def direct(node: _Node, *, device: object = None) -> _Node:
    """Sends what ``node`` returns through Tensorway, to readers on any host and to the driver.

        hidden = dag.direct(first.forward.bind(inp))
        graph = second.forward.bind(hidden)

    The value is anything that :func:`tensorway.put` takes. It is copied on return, so the actor
    may change it at once. Unlike ``with_tensor_transport``, this leaves Ray Direct Transport
    working in the actor. It also takes the graph's input, or one entry of it. ``device`` says
    where torch tensors land in other processes, as in :func:`tensorway.get`.

    Returns:
        ``node``.
    """
    if not isinstance(node, ClassMethodNode | InputNode | InputAttributeNode):
        kind = type(node).__name__
        raise TypeError(f"direct takes a bound method of an actor or an input, not {kind}")
    # A method with several returns has one type for all.
    marked = node.class_method_call if isinstance(node, ClassMethodNode) else None
    depth = DAGContext.get_current().max_inflight_executions
    (marked or node).type_hint = _DirectType(depth, device)
    return node


class _DirectType(ChannelOutputType):
    def __init__(self, depth: int, device: object) -> None:
        self._depth, self._device = depth, device

    def create_channel(
        self, writer: Any, reader_and_node_list: list[Any], driver_actor_id: str | None = None
    ) -> ChannelInterface:
        usual = SharedMemoryType(num_shm_buffers=self._depth)
        inner = usual.create_channel(writer, reader_and_node_list, driver_actor_id)
        others = sum(reader != writer for reader, _ in reader_and_node_list)
        return _DirectChannel(inner, others, self._device) if others else inner


class _Message:
    """A reader in the writer's own actor gets this very object, and so the value itself."""

    def __init__(self, ref: Ref, *value: Any) -> None:
        self.ref, self.value = ref, value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Message, (self.ref,)


class _DirectChannel(ChannelInterface):
    def __init__(self, inner: Any, readers: int, device: object) -> None:
        self._inner, self._readers, self._key = inner, readers, uuid.uuid4().hex
        self._device = device

    def ensure_registered_as_writer(self) -> None:
        self._inner.ensure_registered_as_writer()

    def ensure_registered_as_reader(self) -> None:
        self._inner.ensure_registered_as_reader()

    def write(self, value: Any, timeout: float | None = None) -> None:
        if not isinstance(value, RayTaskError):
            try:
                ref = put(value, readers=self._readers, label="a graph's edge")
            except Error as error:
                value = as_task_error(error)  # Raising would end the whole graph.
            else:
                self._send(_Message(ref, value), timeout)
                return
        self._inner.write(value, timeout)

    def _send(self, message: _Message, timeout: float | None) -> None:
        unread = _unread.setdefault(self._key, deque())
        with contextlib.suppress(DeadlineError):
            while unread:
                unread[0].wait(0)
                unread.popleft()
        unread.append(message.ref)
        try:
            self._inner.write(message, timeout)
        except BaseException:
            message.ref.release()
            raise

    def read(self, timeout: float | None = None) -> Any:
        message = self._inner.read(timeout)
        if not isinstance(message, _Message):
            return message
        if message.value:
            return message.value[0]
        try:
            return get(message.ref, done=True, device=self._device)
        except Exception as error:
            _mark_done(message)
            return as_task_error(error)

    def release_buffer(self, timeout: float | None = None) -> None:
        """The driver has dropped a result unread."""
        if isinstance(message := self._inner.read(timeout), _Message):
            _mark_done(message)

    def close(self) -> None:
        self._inner.close()
        for ref in list(_unread.pop(self._key, ())):
            ref.release()


def _mark_done(message: _Message) -> None:
    with contextlib.suppress(Error):
        message.ref.done()
