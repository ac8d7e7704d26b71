"""The group behind a graph's collectives: formed as the graph compiles, closed as it ends."""

import uuid
from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayChannelError
from ray.experimental.channel.cpu_communicator import CPUCommunicator

from tensorway._compat.ray import graphs
from tensorway._runtime import process
from tensorway.ray._driver_ops import checks
from tensorway.ray._driver_ops.group import ActorGroup

# Ray has just heard from every actor, so one that is this late has died.
_FORMING_SECONDS = 30

_groups: dict[str, ActorGroup] = {}


def lookup(key: str) -> ActorGroup:
    found = _groups.get(key)
    if found is None:
        raise RayChannelError("the graph has been torn down")
    return found


def leave(key: str) -> None:
    """Also ends any collective that is waiting, here or on another rank."""
    if found := _groups.pop(key, None):
        found.close()
        graphs.forget_in_actor(key)


class GraphCommunicator(CPUCommunicator):
    """Ray asks for a GPU on every actor unless a communicator descends from its CPU one.

    Each actor gets several copies of this, so the group is found by a key.
    """

    def __init__(self, actors: Sequence[Any]) -> None:
        handles = checks.distinct_actors("actors", actors)
        super().__init__(len(handles), handles)
        self._key = uuid.uuid4().hex

    def initialize(self, rank: int) -> None:
        leave(self._key)
        super().initialize(rank)
        names = list(map(repr, self.get_actor_handles()))
        forming = min(_FORMING_SECONDS, process.node().timeout)
        _groups[self._key] = ActorGroup(self._key, names, rank, forming)

    def destroy(self) -> None:
        leave(self._key)
