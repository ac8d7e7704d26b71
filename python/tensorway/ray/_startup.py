"""Gets Tensorway registered in the driver and in every worker.

Ray tells an actor of a custom transport only once, from the process that calls it. A restarted
actor would miss that, so each worker registers by itself, from a setup hook.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import ray

from tensorway import _process
from tensorway._imports import when_imported
from tensorway.ray import _metrics

_ENV_HOOK = "RAY_RUNTIME_ENV_HOOK"
_OUR_ENV_HOOK = f"{__name__}.add_to_runtime_env"
_SETUP_HOOK = "worker_process_setup_hook"
_OUR_SETUP_HOOK = "tensorway.ray.setup"
# Where Ray notes a setup hook that it has already exported.
_EXPORTED_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
# Hooks that were there before ours. Variables, so that child processes find them too.
_NEXT_ENV_HOOK = "_TENSORWAY_NEXT_RUNTIME_ENV_HOOK"
_NEXT_SETUP_HOOK = "_TENSORWAY_NEXT_SETUP_HOOK"


def enable() -> None:
    """Makes Ray take ``tensor_transport="tensorway"``. Call it once, before ``ray.init``.

    The job's workers get the driver's ``TENSORWAY_*`` variables and whatever it has passed to
    :func:`tensorway.configure` by the time of ``ray.init``. A setup hook of your own still runs.
    """
    _process.node()  # A wrong setting should fail here, and not in every worker.
    _register()
    if os.environ.get(_ENV_HOOK) != _OUR_ENV_HOOK:
        os.environ[_NEXT_ENV_HOOK] = os.environ.get(_ENV_HOOK, "")
        os.environ[_ENV_HOOK] = _OUR_ENV_HOOK
    if ray.is_initialized():
        _warn_if_workers_lack_the_hook()
    else:
        # Ray skips the hook above under `uv run`, and for a submitted job.
        hooks = getattr(sys.modules.get("ray._private.worker"), "_post_init_hooks", [])
        if _warn_if_workers_lack_the_hook not in hooks:
            hooks.append(_warn_if_workers_lack_the_hook)


def setup() -> None:
    """Sets one worker up. If ``ray.init`` has to come before :func:`enable`, give it this hook.

    ray.init(runtime_env={"worker_process_setup_hook": "tensorway.ray.setup"})
    tensorway.ray.enable()
    """
    # Loading this module has seen to the registration.
    if next_hook := os.environ.get(_NEXT_SETUP_HOOK):
        _load(next_hook)()


def _register() -> None:
    import tensorway.ray._transport  # noqa: F401


def _register_groups() -> None:
    import tensorway.ray._group  # noqa: F401


def _load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _warn_if_workers_lack_the_hook() -> None:
    context = ray.get_runtime_context()
    is_driver = context.worker.mode == ray.SCRIPT_MODE
    if is_driver and not context.runtime_env.get(_SETUP_HOOK):
        _process.logger.warning(
            "Ray started without Tensorway's worker hook, so restarted actors will lack the "
            "transport and workers will not get this process's settings; call enable() before "
            "ray.init, or add %r: %r to the runtime_env",
            _SETUP_HOOK,
            _OUR_SETUP_HOOK,
        )


def add_to_runtime_env(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    """Ray calls this from ``ray.init``."""
    if next_hook := os.environ.get(_NEXT_ENV_HOOK):
        runtime_env = _load(next_hook)(runtime_env)
    runtime_env = dict(runtime_env or {})
    variables = {name: text for name, text in os.environ.items() if name.startswith("TENSORWAY_")}
    variables |= {f"TENSORWAY_{name.upper()}": text for name, text in _process.settings.items()}
    variables |= runtime_env.get("env_vars") or {}
    theirs = runtime_env.get(_SETUP_HOOK)
    if _EXPORTED_HOOK not in variables and theirs is not setup:
        if isinstance(theirs, str) and theirs != _OUR_SETUP_HOOK:
            variables[_NEXT_SETUP_HOOK] = theirs
        runtime_env[_SETUP_HOOK] = _before(theirs) if callable(theirs) else _OUR_SETUP_HOOK
    return runtime_env | {"env_vars": variables}


def _before(theirs: Callable[[], object]) -> Callable[[], None]:
    def set_up_worker() -> None:
        setup()
        theirs()

    return set_up_worker


# On import, because `@ray.method` checks the transport's name, often before `enable` has run.
# Importing torch now would slow every worker's start, and would fix torch's thread count before
# Ray sets it. Ray imports torch itself before it looks for any transport.
when_imported("torch", _register)
# Ray's groups have a registry of their own, in a package that imports torch.
when_imported("ray.util.collective", _register_groups)
_process.when_started(_metrics.start)
