"""This process's use of its node's unit, which it starts if nobody has."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway import _native
from tensorway._compat.ray import objects, pickling
from tensorway._errors import CapacityError, DeadlineError, Error, PeerLostError
from tensorway._runtime import process
from tensorway._values.pack import Packed
from tensorway.ray._objects.unit import NAMESPACE, TensorwayObjectUnit, name_of

_BATCH = 32
"""How many slots are fetched at a time. The next batch is asked for when half are left."""
_START_TIMEOUT = 30
# A unit that does not answer in the first of these many seconds is done without for the second.
_REPLY_TIMEOUT, _PAUSE = 10, 10
_SLOWEST_COPY = 50e6
"""The bytes in a second that a put is allowed on top of that."""
_LOOK_INTERVAL = 2
"""How often a reader that is kept waiting looks whether Ray has given up the value's node."""

capacity: int | None = None
"""That of a unit which this process starts."""


@dataclass
class Slot:
    """A place for one value in the unit, which frees it when Ray's count of `sentinel` ends."""

    ticket: _native.Ticket
    sentinel: Any
    receipt: tuple[_native.Ticket, Any] | None
    """An empty slot and its sentinel."""

    def hand_over(self) -> None:
        """Returns once the unit knows who has the result that the sentinel is in.

        Ray tells the unit only when this process drops the sentinel, and the news would be lost if
        the process were killed just after its reply. Such news arrives in order, so the unit has it
        once it has freed a second slot, which is dropped after the first.
        """
        assert self.receipt is not None
        ticket, self.sentinel = self.receipt[0], None
        self.receipt = None
        with contextlib.suppress(Error):
            process.node().wait([ticket], _REPLY_TIMEOUT)


class Client:
    def __init__(self) -> None:
        self.node: str = ray.get_runtime_context().get_node_id()
        self._lock = threading.Lock()
        self._unit: Any = None
        self._slots: deque[Slot] = deque()
        self._coming: list[Future[Any]] = []
        self._paused_until = 0.0
        self._warned: set[str] = set()

    def put(self, packed: Packed, nbytes: int, label: str) -> Slot | None:
        """``None`` if the value has to go to Ray's store."""
        if (slot := self._take()) is None:
            return None
        try:
            timeout = _REPLY_TIMEOUT + nbytes / _SLOWEST_COPY
            slot.ticket = process.node().put_into(slot.ticket, packed, label, timeout)
        except CapacityError as error:
            self._warn_once("is full", error)
            if unit := self._unit:
                objects.on_new_thread(lambda: unit.evict.remote(nbytes))
        except Error as error:
            with self._lock:
                self._give_up(error)
        else:
            return slot
        return None

    def _take(self, count: int = 1) -> Slot | None:
        """With a `count` of 0 it only makes sure of having slots, which keep the unit alive."""
        with self._lock:
            if time.monotonic() < self._paused_until:
                return None
            try:
                if self._unit is None:
                    self._connect()
                elif not self._slots:
                    self._receive(_REPLY_TIMEOUT)
                if count and len(self._slots) <= _BATCH // 2 and not self._coming:
                    self._request()
            except (RayError, TimeoutError, ValueError) as error:
                self._give_up(error)
                return None
            return self._slots.popleft() if count else self._slots[0]

    def _connect(self) -> None:
        ends = time.monotonic() + _START_TIMEOUT
        for is_last in False, False, True:
            try:
                self._unit, self._coming = objects.on_new_thread(self._start), []
                return self._receive(ends - time.monotonic())
            except ActorDiedError:
                if is_last:
                    raise
                time.sleep(0.2)  # The unit was idle, and was ending.

    def _start(self) -> Any:
        """It is detached, since a value may belong to an actor that outlives this job."""
        unit: Any = ray.remote(TensorwayObjectUnit)
        return unit.options(
            num_cpus=0,
            name=name_of(self.node),
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            max_concurrency=10_000,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
        ).remote(capacity)

    def _request(self) -> None:
        reserve = self._unit.reserve.options(num_returns=2)
        self._coming = objects.on_new_thread(lambda: [it.future() for it in reserve.remote(_BATCH)])

    def _receive(self, timeout: float) -> None:
        if not self._coming:
            self._request()
        slots, receipts = (
            [(_native.Ticket.from_bytes(ticket), ref) for ticket, ref in future.result(timeout)]
            for future in self._coming
        )
        self._coming = []
        self._slots.extend(Slot(*it, receipt) for it, receipt in zip(slots, receipts, strict=True))

    def _give_up(self, error: Exception) -> None:
        """Call with the lock. A unit that has died is replaced at its next use."""
        has_served = isinstance(error, PeerLostError | ActorDiedError) and bool(self._slots)
        self._paused_until = 0 if has_served else time.monotonic() + _PAUSE
        self._unit, self._slots, self._coming = None, deque(), []
        self._warn_once("cannot be used", error)

    def _warn_once(self, state: str, error: Exception) -> None:
        if state not in self._warned:
            self._warned.add(state)
            process.logger.warning(
                "this node's unit %s, so large values take Ray's own way for now: %s",
                state,
                str(error) or "it does not answer",
            )

    def pull(
        self,
        wanted: list[tuple[_native.Ticket, objects.Identity]],
        nodes: Iterable[str],
        timeout: float,
    ) -> list[_native.Ticket | None]:
        """A copy in this node's unit for each ticket, which comes with its Ray object's name.

        There is none if the unit has no room, or if one of the values' `nodes` is dead.
        """
        ends, nothing = time.monotonic() + timeout, [None] * len(wanted)
        if self._take(0) is None or (unit := self._unit) is None:
            return list(nothing)
        named = [(ticket.to_bytes(), ray_object) for ticket, ray_object in wanted]
        future = _call(lambda: unit.pull.remote(named))
        while True:
            try:
                copies = future.result(min(max(ends - time.monotonic(), 0), _LOOK_INTERVAL))
                return [copy and _native.Ticket.from_bytes(copy) for copy in copies]
            except RayError as error:
                with self._lock:
                    self._give_up(error)
                return list(nothing)
            except TimeoutError:
                if time.monotonic() >= ends:
                    raise DeadlineError(f"{wanted[0][0]} is still on its way") from None
                if not _live_nodes().issuperset(nodes):
                    return list(nothing)


def check_alive(node: str) -> None:
    """A host that has vanished sends no word, and a get would wait for all of its time."""
    if node not in _live_nodes():
        raise PeerLostError(f"the node {node} has died")


def find(ticket: _native.Ticket, timeout: float) -> _native.Ticket | None:
    """A copy in any node's unit of a value that its own unit has lost."""
    named = ray.util.list_named_actors(all_namespaces=True)
    ends, futures = time.monotonic() + min(timeout, _REPLY_TIMEOUT), []
    for name in {each["name"] for each in named if each["namespace"] == NAMESPACE}:
        with contextlib.suppress(ValueError):  # It has just ended.
            unit: Any = ray.get_actor(name, NAMESPACE)
            futures.append(_call(functools.partial(unit.find.remote, ticket.to_bytes())))
    for future in futures:
        with contextlib.suppress(RayError, TimeoutError):
            if copy := future.result(max(ends - time.monotonic(), 0)):
                return _native.Ticket.from_bytes(copy)
    return None


def _call(submit: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = objects.on_new_thread(lambda: submit().future())
    return future


def _live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def current() -> Client:
    """After ``ray.shutdown`` and a new ``ray.init``, there is a new one."""
    return _of_worker(pickling.worker_id())


@functools.lru_cache(maxsize=1)
def _of_worker(worker_id: bytes) -> Client:
    return Client()
