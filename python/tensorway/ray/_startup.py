"""Gets Tensorway registered in the driver and in every worker.

Ray tells an actor of a custom transport only once, from the process that calls it. A restarted
actor would miss that, so each worker registers by itself, from a setup hook.
"""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import ray
import wrapt

from tensorway._compat.ray import hooks, pickling, runtime
from tensorway._errors import ConfigError
from tensorway._runtime import process
from tensorway._store.store import parse_capacity
from tensorway.ray import _metrics, _objects, _rdt  # noqa: F401
from tensorway.ray._objects import client, writer
from tensorway_startup import NEXT_SETUP_HOOK, OBJECTS, before_users_hook, set_up_worker

_SETUP_HOOK = "worker_process_setup_hook"
_OUR_SETUP_HOOK = "tensorway_startup.set_up_worker"
_PUBLIC_SETUP_HOOK = "tensorway.ray.setup"

_for_workers: dict[str, str] = {}
"""Variables that say what `enable` has been asked for."""


def enable(*, objects: bool = False, capacity: int | str | None = None) -> None:
    """Makes Ray take ``tensor_transport="tensorway"``. Call it once, before ``ray.init``.

    The job's workers get the driver's ``TENSORWAY_*`` variables and whatever it has passed to
    :func:`tensorway.configure` by the time of ``ray.init``. A setup hook of your own still runs.

    Args:
        objects: Also carries the large tensors and arrays of the job's ordinary results, arguments
            and puts, as ``tensorway run`` does.
        capacity: The most memory that those take on each node, beside Ray's object store. By
            default, a third of what that store leaves.
    """
    process.node()  # A wrong setting should fail here, and not in every worker.
    hooks.require("enable")
    if objects:
        _carry_objects(parse_capacity(capacity) or client.capacity)
    elif capacity is not None:
        raise ConfigError("capacity is that of ordinary objects, so it needs objects=True")
    else:
        _register()
    _wrap_connect()
    if ray.is_initialized():
        _warn_if_workers_lack_the_hook()


def setup() -> None:
    """Sets one worker up. If ``ray.init`` has to come before :func:`enable`, give it this hook.

    ray.init(runtime_env={"worker_process_setup_hook": "tensorway.ray.setup"})
    tensorway.ray.enable()
    """
    # Loading this module has seen to the registration. The variable is removed because a task may
    # start a program of its own.
    if capacity := os.environ.pop(OBJECTS, None):
        _carry_objects(int(capacity) or None)


def _carry_objects(capacity: int | None) -> None:
    hooks.require("objects")
    client.capacity = capacity
    if not _for_workers:
        writer.install()
        hooks.wrap("connect client", _connect_client)
    _for_workers[OBJECTS] = str(capacity or 0)


def _connect_client(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    process.logger.warning(
        "through Ray Client, objects take Ray's own way; run the program on a node of the cluster, "
        "or as a submitted job, for Tensorway to carry them"
    )
    return original(*args, **options)


def _register() -> None:
    """An import hook runs under its module's lock, so it must import with a statement.

    If another thread is loading the same thing and waits for that lock, `import_module` raises.
    """
    import tensorway.ray._transport  # noqa: F401


def _register_groups() -> None:
    import tensorway.ray._group  # noqa: F401


def _warn_if_workers_lack_the_hook() -> None:
    runtime_env = ray.get_runtime_context().runtime_env
    ours = _OUR_SETUP_HOOK, _PUBLIC_SETUP_HOOK, setup.__name__, "set_up_tensorway_first"
    if not pickling.is_driver():
        return
    if _for_workers and OBJECTS not in runtime_env.get("env_vars", ()):
        process.logger.warning(
            "Ray started before enable(objects=True), so only this process's puts and arguments "
            "will travel by Tensorway; call it before ray.init, or use `tensorway run`"
        )
    if runtime_env.get(_SETUP_HOOK) not in ours:
        process.logger.warning(
            "Ray started without Tensorway's worker hook, so plain tasks and restarted actors will "
            "lack the transport and workers will not get this process's settings; call enable() "
            "before ray.init, or make %r the runtime_env's %r",
            _PUBLIC_SETUP_HOOK,
            _SETUP_HOOK,
        )


@functools.cache
def _wrap_connect() -> None:
    hooks.wrap("connect", _connect)


def _connect(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """``ray.init`` calls this last, when it has merged the runtime environments of its argument,
    a `JobConfig`, a submitted job, ``uv run`` and ``RAY_RUNTIME_ENV_HOOK``."""
    if options.get("mode") == ray.SCRIPT_MODE:
        # The user's own object stays as it is, so that it can start another job.
        config = options["job_config"] = copy.copy(options["job_config"])
        config.set_runtime_env(_with_hook_and_settings(config.runtime_env))
    return original(*args, **options)


def _with_hook_and_settings(runtime_env: dict[str, Any]) -> dict[str, Any]:
    variables = {name: text for name, text in os.environ.items() if name.startswith("TENSORWAY_")}
    variables |= {f"TENSORWAY_{name.upper()}": text for name, text in process.settings.items()}
    variables |= _for_workers | (runtime_env.get("env_vars") or {})
    # In a submitted job, Ray has exported the job's hook already.
    exported = variables.pop(runtime.EXPORTED_HOOK, None)
    theirs = runtime_env.get(_SETUP_HOOK)
    hook: object = _OUR_SETUP_HOOK
    if callable(theirs):
        hook = _before(theirs)
    elif not isinstance(theirs, str | None):
        hook = theirs  # Ray says what is wrong with it.
    elif (exported or theirs) not in (None, _OUR_SETUP_HOOK, _PUBLIC_SETUP_HOOK):
        variables[NEXT_SETUP_HOOK] = exported or theirs or ""
    return {**runtime_env, _SETUP_HOOK: hook, "env_vars": variables}


def _before(theirs: Callable[[], object]) -> Callable[[], None]:
    def set_up_tensorway_first() -> None:
        set_up_worker()
        before_users_hook()
        theirs()

    return set_up_tensorway_first


# On import, because `@ray.method` checks the transport's name, often before `enable` has run.
# Importing torch now would slow every worker's start, and would fix torch's thread count before
# Ray sets it. Ray imports torch itself before it looks for any transport.
wrapt.register_post_import_hook(lambda _: _register(), "torch")
# Ray's groups have a registry of their own, in a package that imports torch.
wrapt.register_post_import_hook(lambda _: _register_groups(), "ray.util.collective")
process.when_started(_metrics.start)
