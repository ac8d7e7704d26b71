"""A sender and its receivers, and the timed hop between them."""

import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental.collective import create_collective_group, destroy_collective_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway.cli._common.errors import CommandError, one_line
from tensorway.cli._common.local_ray import result, start_actor
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host, Link
from tensorway_bench._suites._ray._actors import NixlSender, Receiver, Sender
from tensorway_bench._suites._ray._peers import Peer, Work, environment


class Pair:
    """The actors of one family of peers."""

    def __init__(self, peer: Peer, work: Work, link: Link | None, here: str, there: str) -> None:
        def start(cls: type, host: Host | None, node: str, *args: object) -> Any:
            return start_actor(
                cls,
                *args,
                direct=peer.transport is not None,
                env=environment(peer.family, host),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )

        self._family = peer.family
        self._group: Any = None
        sender = NixlSender if peer.family == "nixl" else Sender
        self._sender = start(sender, link.there, there) if link else start(sender, None, here)
        host = link.here if link else None
        self._receivers = [start(Receiver, host, here, work.writes) for _ in range(work.readers)]

    def connect(self, peer: Peer, cases: Sequence[Case]) -> None:
        """Sets the transport up and makes one tiny hop, so that no timing pays for either."""
        try:
            if self._family == "gloo":
                self._group = create_collective_group([self._sender, *self._receivers], "gloo")
            elif self._family == "nixl":
                pooled = max((case.nbytes for case in cases if case.count > 1), default=1)
                result(self._sender.make_pool.remote(pooled))
            self.prepare(Case(1))
        except RayError as error:
            raise CommandError(one_line(error)) from error
        self.hop(peer)

    def prepare(self, case: Case, as_arrays: bool = False) -> None:
        self._case, self._as_arrays = case, as_arrays
        self._seed = result(self._sender.prepare.remote(case))

    def hop(self, peer: Peer) -> float:
        """Seconds from the driver's first call until it hears that every receiver has the value."""
        send = self._sender.send_arrays if self._as_arrays else self._sender.send
        if peer.transport:
            send = send.options(tensor_transport=peer.transport)
        try:
            start = time.perf_counter()
            value = send.remote()
            result([receiver.receive.remote(value) for receiver in self._receivers])
            seconds = time.perf_counter() - start
            result([each.check.remote(self._case, self._seed) for each in self._receivers])
            del value
            self._seed = result(self._sender.advance.remote())
        except RayError as error:
            raise CommandError(one_line(error)) from error
        return seconds

    def trim(self) -> None:
        result([actor.trim.remote() for actor in (self._sender, *self._receivers)])

    def path(self) -> str:
        is_ours = self._family == "tensorway"
        return str(result(self._receivers[0].path.remote())) if is_ours else ""

    def close(self) -> None:
        if self._group is not None:
            destroy_collective_group(self._group)
        for actor in self._sender, *self._receivers:
            ray.kill(actor)
