"""Ray on this host, with a second node on the other one if there is a link."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.local_ray import local_ray
from tensorway_bench._harness._hosts import Link
from tensorway_bench._suites._ray._node import Node

_JOIN_SECONDS = 120
_POLL_SECONDS = 0.1


@contextmanager
def cluster(link: Link | None) -> Iterator[tuple[str, str]]:
    """Yields the ids of the receivers' node, and of the senders' node when there are two."""
    with local_ray(link.here.address if link else None):
        context = ray.get_runtime_context()
        here = context.get_node_id()
        if link is None:
            yield here, here
            return
        with link.there.start(Node) as node:
            node.call(Node.join, context.gcs_address, link.there.address)
            deadline = time.monotonic() + _JOIN_SECONDS
            while not (others := _node_ids() - {here}):
                node.call(Node.check)
                if time.monotonic() > deadline:
                    raise CommandError(f"the second Ray node did not join in {_JOIN_SECONDS} s")
                time.sleep(_POLL_SECONDS)
            yield here, others.pop()


def _node_ids() -> set[str]:
    return {node["NodeID"] for node in ray.nodes()}  # type: ignore[no-untyped-call]
