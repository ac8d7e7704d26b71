"""A store whose units are Ray actors, one on each node."""

import math
from collections.abc import Iterable
from typing import Any

import ray
import wrapt
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway._errors import ConfigError, DeadlineError, Error, PeerLostError
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._store.store import Store, of_units, units_of


class TensorwayStoreUnit:
    """Its Python only waits: Rust threads do the serving."""

    def start(self, capacity: int | str | None, settings: dict[str, str]) -> list[bytes] | Error:
        try:
            process.change(settings)
            self._store = Store(capacity)
        except Error as error:
            return error
        return units_of(self._store)

    def serve(self) -> None:
        """Ray keeps an actor for as long as it has a task, although nobody holds its handle."""
        Ref(self._store._native.units[0]).wait(math.inf)


def start_store(
    capacity: int | str | None = None,
    *,
    nodes: str | Iterable[str] | None = None,
    timeout: Seconds | None = None,
) -> Store:
    """Starts a :class:`tensorway.Store` with a unit on each node of the cluster.

        store = tensorway.ray.start_store(capacity="64GiB", nodes="storage")

    A put lands on the nearest unit with room. A unit is an actor that reserves no CPU, and its
    values die with it. The units end when the store is closed or this process exits.

    Args:
        capacity: The most bytes that each unit holds. By default, half of its node's memory.
        nodes: The nodes that get a unit, each named by its id, address or host name, or by a
            custom resource that it has. By default, all that are alive.
        timeout: The seconds that starting may take. By default, the setting of that name.

    Raises:
        ConfigError: A name fits no node, or the capacity is wrong.
    """
    limit = seconds("timeout", timeout)
    limit = process.node().timeout if limit is None else limit
    if not ray.is_initialized():
        raise ConfigError("start_store needs Ray; call ray.init first")
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    chosen = _choose(alive, nodes)
    unit: Any = ray.remote(num_cpus=0, max_restarts=0)(TensorwayStoreUnit)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in chosen]
    actors = [unit.options(scheduling_strategy=place).remote() for place in places]
    try:
        started = [actor.start.remote(capacity, process.settings) for actor in actors]
        ready, _ = ray.wait(started, num_returns=len(started), timeout=min(limit, 1e6))
        done = set(ready)
        units = [_unit(node, ref, ref in done) for node, ref in zip(chosen, started, strict=True)]
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        raise
    for actor in actors:
        actor.serve.remote()
    return of_units(units)


def offer_to_transfer_queue() -> None:
    """Gives a worker the backend once it imports TransferQueue, which looks for no plug-ins."""

    def register(module: object) -> None:
        try:
            import tensorway.transfer_queue  # noqa: F401
        except (ImportError, ConfigError) as error:
            process.logger.debug("TransferQueue does not get the backend: %s", error)

    if ray.is_initialized():
        wrapt.register_post_import_hook(register, "transfer_queue")


def _choose(alive: list[dict[str, Any]], names: str | Iterable[str] | None) -> list[dict[str, Any]]:
    if names is None:
        return alive
    if not isinstance(names, Iterable):
        raise ConfigError(f"nodes is {names!r}, but must be a node's name or a list of them")
    chosen: dict[str, dict[str, Any]] = {}
    for name in [names] if isinstance(names, str) else names:
        fitting = {node["NodeID"]: node for node in alive if _is_called(node, name)}
        if not fitting:
            known = ", ".join(sorted(map(_name, alive)))
            raise ConfigError(
                f"no live node has {name!r} as its id, address, host name or resource; "
                f"the nodes are {known}"
            )
        chosen |= fitting
    if not chosen:
        raise ConfigError("nodes is empty, and a store needs at least one unit")
    return list(chosen.values())


def _is_called(node: dict[str, Any], name: str) -> bool:
    names = node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]
    return name in names or node["Resources"].get(name, 0) > 0


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _unit(node: dict[str, Any], started: Any, is_ready: bool) -> bytes:
    what = f"the store's unit on {_name(node)}"
    if not is_ready:
        raise DeadlineError(f"{what} has not started in time")
    try:
        outcome = ray.get(started)
    except ray.exceptions.RayError as error:
        raise PeerLostError(f"{what} could not start: {error}") from error
    if isinstance(outcome, Error):
        raise type(outcome)(f"{what} could not start: {outcome}")
    unit: bytes = outcome[0]
    return unit
