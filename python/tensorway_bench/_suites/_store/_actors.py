"""A writer and a reader as Ray actors, on one node or two."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway.cli._common.errors import CommandError, one_line
from tensorway.cli._common.local_ray import result, start_actor
from tensorway_bench._harness._hosts import Link
from tensorway_bench._suites._ray._peers import environment
from tensorway_bench._suites._store._endpoints import Call, End


@contextmanager
def pair(
    cls: type[End], link: Link | None, nodes: tuple[str, str], direct: bool
) -> Iterator[tuple[Call, Call]]:
    places = zip((link.there, link.here) if link else (None, None), reversed(nodes), strict=True)
    writer, reader = (
        start_actor(
            cls,
            direct=direct,
            env=environment("store", host),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        for host, node in places
    )
    try:
        yield _by_name(writer), _by_name(reader)
    finally:
        ray.kill(writer)
        ray.kill(reader)


def _by_name(actor: Any) -> Call:
    def call(method: str, *args: object) -> Any:
        try:
            return result(getattr(actor, method).remote(*args))
        except RayError as error:
            raise CommandError(one_line(error)) from error

    return call
