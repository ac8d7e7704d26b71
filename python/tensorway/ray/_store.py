"""A store whose units are Ray actors, one on each node."""

import contextlib
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ray
import wrapt
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway import _native
from tensorway._compat.ray import runtime
from tensorway._errors import ConfigError, DeadlineError, Error, PeerLostError
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._store.store import Folder, Store, parse_capacity, spill_folder, wrap

_Node: TypeAlias = dict[str, Any]

_DEFAULT_COPIES = 2
# The seconds between two looks at the cluster's nodes.
_INTERVAL = 1.0
# A node whose unit has died gets another after the first of these many seconds. The wait doubles up
# to the second, since whatever killed that unit may well kill the next.
_RESTART_DELAYS = 10.0, 600.0


class TensorwayStoreUnit:
    """Rust threads do the serving, so its Python only starts them."""

    def start(
        self, capacity: int | None, spill: str | None, settings: dict[str, str]
    ) -> Store | Error:
        try:
            process.change(settings)
            return Store(capacity, spill=spill)
        except Error as error:
            return error


def start_store(
    capacity: int | str | None = None,
    *,
    nodes: str | Iterable[str] | None = None,
    copies: int | None = None,
    spill: Folder | None = None,
    timeout: Seconds | None = None,
) -> Store:
    """Starts a :class:`tensorway.Store` with a unit on each node of the cluster.

        store = tensorway.ray.start_store(capacity="64GiB", nodes="storage")

    A unit is an actor that reserves no CPU. A node that joins later gets one too. This process owns
    the units and decides which are members, so they end when it exits or the store is closed.

    Args:
        capacity: The most memory that each unit takes. By default, half of its node's.
        nodes: The nodes that get a unit, each named by its id, address or host name, or by a
            custom resource that it has. By default, all.
        copies: On how many nodes each value is kept, if there are that many. By default, 2.
        spill: A folder on each node's own disk, to which a full unit moves its coldest values.
        timeout: The seconds that starting may take. By default, the setting of that name.

    Raises:
        ConfigError: A name fits no node, or another argument is wrong.
    """
    limit = seconds("timeout", timeout)
    limit = process.node().timeout if limit is None else limit
    arguments, count = (parse_capacity(capacity), spill_folder(spill)), _parse_copies(copies)
    if not ray.is_initialized():
        raise ConfigError("start_store needs Ray; call ray.init first")
    alive = _live_nodes()
    units = _Units(_check_names(alive, nodes), arguments, count)
    return units.start(alive, limit, copies is not None)


@dataclass
class _Unit:
    node: _Node
    actor: Any
    started: Any
    """The result of the actor's `start`."""
    store: _native.Store | None = None
    """Set once it has been given to the authority."""


class _Units:
    """Keeps a unit on each chosen node, until the store is closed or Ray is shut down."""

    def __init__(self, names: list[str] | None, arguments: tuple[object, ...], copies: int) -> None:
        self._names, self._arguments, self._copies = names, arguments, copies
        self._class: Any = ray.remote(num_cpus=0, max_restarts=0)(TensorwayStoreUnit)
        self._authority = _native.Authority(process.node(), copies)
        self._worker = ray.get_runtime_context().get_worker_id()
        self._units: dict[str, _Unit] = {}
        self._restarts: dict[str, tuple[float, float]] = {}
        """For each node whose unit has failed, when it gets the next and how long that wait is."""

    def start(self, alive: list[_Node], timeout: float, warns: bool) -> Store:
        ends = time.monotonic() + timeout
        try:
            self._launch(alive)
            units = self._wait_for_units(timeout)
            self._authority.add(process.node(), units, max(ends - time.monotonic(), 0))
            if (store := self._authority.store()) is None:
                raise PeerLostError("the store was closed as it started")
        except BaseException:
            self._end()
            raise
        if warns and len(units) < self._copies:
            process.logger.warning(
                "a store has %d of the %d nodes that its copies need, and so makes fewer for now",
                len(units),
                self._copies,
            )
        threading.Thread(target=self._watch, name="tensorway-store", daemon=True).start()
        return wrap(store)

    def _wait_for_units(self, timeout: float) -> list[_native.Store]:
        """Goes on without a unit that has died, as it would a moment later, unless all have."""
        started = [unit.started for unit in self._units.values()]
        ready = set(ray.wait(started, num_returns=len(started), timeout=min(timeout, 1e6))[0])
        units = []
        for name, unit in list(self._units.items()):
            try:
                units.append(_finish_start(unit, unit.started in ready))
            except PeerLostError as error:
                if len(self._units) == 1:
                    raise
                process.logger.warning("%s", error)
                self._drop(name)
        return units

    def _launch(self, alive: list[_Node]) -> None:
        for node in alive:
            name = node["NodeID"]
            is_chosen = self._names is None or any(_is_called(node, it) for it in self._names)
            is_due = self._restarts.get(name, (0, 0))[0] <= time.monotonic()
            if is_chosen and is_due and name not in self._units:
                place = NodeAffinitySchedulingStrategy(name, soft=False)
                actor = self._class.options(scheduling_strategy=place).remote()
                started = actor.start.remote(*self._arguments, process.settings)
                self._units[name] = _Unit(node, actor, started)

    def _watch(self) -> None:
        while self._authority.store():
            time.sleep(_INTERVAL)
            with runtime.connection() as worker:
                if worker != self._worker or not self._authority.store():
                    break
                try:
                    joined = self._review()
                except ray.exceptions.RayError as error:
                    process.logger.info("a store cannot look at the cluster's nodes: %s", error)
                    continue
            # The authority goes on by itself if they are slow to join.
            with contextlib.suppress(Error):
                self._authority.add(process.node(), joined, 0)
        self._end()

    def _review(self) -> list[_native.Store]:
        """Drops the units that have gone and launches new ones. Gives those that have started."""
        alive, joined = _live_nodes(), []
        names = {node["NodeID"] for node in alive}
        for name, unit in list(self._units.items()):
            if name not in names or (unit.store and self._authority.has_lost(unit.store)):
                self._drop(name)
            elif not unit.store and ray.wait([unit.started], timeout=0)[0]:
                try:
                    joined.append(_finish_start(unit, True))
                except Error as error:
                    process.logger.warning("%s", error)
                    self._drop(name)
        self._launch(alive)
        return joined

    def _drop(self, name: str) -> None:
        unit, (first, longest) = self._units.pop(name), _RESTART_DELAYS
        if unit.store:
            self._authority.remove(unit.store)
        ray.kill(unit.actor)
        delay = min(max(2 * self._restarts.get(name, (0, 0))[1], first), longest)
        self._restarts[name] = time.monotonic() + delay, delay

    def _end(self) -> None:
        with runtime.connection() as worker:
            for unit in self._units.values() if worker == self._worker else ():
                ray.kill(unit.actor)
            self._units.clear()
        if store := self._authority.store():
            with contextlib.suppress(Error):
                store.close(process.node(), _INTERVAL)


def offer_to_transfer_queue() -> None:
    """Gives a worker the backend once it imports TransferQueue, which looks for no plug-ins."""

    def register(module: object) -> None:
        try:
            import tensorway.transfer_queue  # noqa: F401
        except (ImportError, ConfigError) as error:
            process.logger.debug("TransferQueue does not get the backend: %s", error)

    if ray.is_initialized():
        wrapt.register_post_import_hook(register, "transfer_queue")


def _parse_copies(copies: object) -> int:
    text = str(_DEFAULT_COPIES if copies is None else copies).strip().removesuffix(".0")
    if not (text.isascii() and text.isdecimal() and 1 <= int(text) < 1 << 16):
        raise ConfigError(f"copies is {copies!r}, but must be a whole number from 1 up")
    return int(text)


def _live_nodes() -> list[_Node]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _check_names(alive: list[_Node], names: str | Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    if not isinstance(names, Iterable):
        raise ConfigError(f"nodes is {names!r}, but must be a node's name or a list of them")
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if not any(_is_called(node, name) for node in alive):
            known = ", ".join(sorted(map(_name, alive)))
            raise ConfigError(
                f"no live node has {name!r} as its id, address, host name or resource; "
                f"the nodes are {known}"
            )
    if not listed:
        raise ConfigError("nodes is empty, and a store needs at least one unit")
    return listed


def _is_called(node: _Node, name: str) -> bool:
    names = node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]
    return name in names or node["Resources"].get(name, 0) > 0


def _name(node: _Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _finish_start(unit: _Unit, is_ready: bool) -> _native.Store:
    what = f"the store's unit on {_name(unit.node)}"
    if not is_ready:
        raise DeadlineError(f"{what} has not started in time")
    try:
        outcome: Store | Error = ray.get(unit.started)
    except ray.exceptions.RayError as error:
        raise PeerLostError(f"{what} could not start: {error}") from error
    if isinstance(outcome, Error):
        raise type(outcome)(f"{what} could not start: {outcome}")
    unit.store = outcome._native
    return unit.store
