"""Loads Tensorway into a Ray process without changing when that process loads numpy.

Importing `tensorway` loads numpy, which reads ``OMP_NUM_THREADS`` only then. A program may set that
variable first, and Ray sets it in a worker as the first task starts. So this package stands apart.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

OBJECTS = "_TENSORWAY_OBJECTS"
"""Set if ordinary objects are to travel by Tensorway: to a unit's capacity, or else to 0."""
NEXT_SETUP_HOOK = "_TENSORWAY_NEXT_SETUP_HOOK"
"""The variable that names the user's own hook, which runs after ours."""

_LOADERS = "load_actor_class", "get_execution_info"


def set_up_worker() -> None:
    """Ray's setup hook. Tensorway is loaded just before the first task's own code is."""
    manager = sys.modules["ray._private.function_manager"].FunctionActorManager
    is_loaded: list[bool] = []

    def load_first(name: str) -> Callable[..., Any]:
        original = getattr(manager, name)

        @functools.wraps(original)
        def load(self: object, *args: Any) -> Any:
            if is_loaded:
                return original(self, *args)
            is_loaded.append(True)
            import tensorway.ray

            tensorway.ray.setup()
            # From the start, since Tensorway has now wrapped these functions too.
            return getattr(self, name)(*args)

        return load

    for name in _LOADERS:
        setattr(manager, name, load_first(name))
    if next_hook := os.environ.pop(NEXT_SETUP_HOOK, None):
        before_users_hook()
        hooks = sys.modules["ray._private.runtime_env.setup_hook"]
        if failure := hooks.load_and_execute_setup_hook(next_hook):
            raise RuntimeError(failure)


def before_users_hook() -> None:
    """That hook may count on the transports, unless its program need not know of Tensorway."""
    if OBJECTS not in os.environ:
        import tensorway.ray  # noqa: F401
