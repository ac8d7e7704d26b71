"""Tensorway as a checkpoint engine of verl, which moves weights from the trainer to the rollouts.

    actor_rollout_ref.rollout.checkpoint_engine.backend=tensorway
    actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=tensorway.verl

Importing this package registers the engine.
"""

from tensorway import _compat

try:
    import verl.checkpoint_engine as _checkpoint_engine
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"tensorway.verl needs {_error.name}; run: pip install 'tensorway[verl]'", name=_error.name
    ) from _error

from verl import __version__ as _version

_compat.require_version("verl", _version)

from tensorway.verl._engine import Engine  # noqa: E402
from tensorway.verl._manager import Manager  # noqa: E402
from tensorway.verl._options import NAME as _NAME  # noqa: E402

__all__ = ["Engine", "Manager"]

_checkpoint_engine.CheckpointEngineRegistry.register(_NAME)(Engine)
