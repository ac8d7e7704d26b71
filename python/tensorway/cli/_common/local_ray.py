"""A Ray of our own, which joins no running cluster and reports no usage."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from tensorway.cli._common.errors import CommandError, one_line

# Long enough for a large model on a slow link: it only turns a hang into an error.
_DEADLINE_SECONDS = 600


@contextmanager
def local_ray(address: str | None = None) -> Iterator[None]:
    """Starts a head node with Tensorway enabled, on `address` if other nodes are to join."""
    import tensorway.ray

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    tensorway.ray.enable()
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=address,
        )
        yield
    except RayError as error:
        raise CommandError(f"a Ray task failed: {one_line(error)}") from error
    finally:
        ray.shutdown()


def result(refs: Any) -> Any:
    """`ray.get`, with a deadline."""
    return ray.get(refs, timeout=_DEADLINE_SECONDS)


def start_actor(cls: type, *args: object, direct: bool, env: dict[str, str], **options: Any) -> Any:
    """Starts an actor that reserves no CPU, so that any number fit on a small machine.

    `direct` lets it use Ray Direct Transport, and `env` is added to its environment.
    """
    if direct:
        options["enable_tensor_transport"] = True
    remote: Any = ray.remote(num_cpus=0, runtime_env={"env_vars": env}, **options)
    return remote(cls).remote(*args)
