"""Pauses the garbage collector while the objects for many tensors are made.

None of them is garbage, but every 700 new objects set off a pass, and enough passes set off a
full one. That takes 100 ms in a process that has imported torch, and longer as our tables grow.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_MANY = 1000
_is_paused = False
_NOT_PAUSED = contextlib.nullcontext()


def paused_for(count: int) -> contextlib.AbstractContextManager[None]:
    """`count` is the number of tensors."""
    return _paused() if count > _MANY and gc.isenabled() else _NOT_PAUSED


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    global _is_paused
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused = False


def _resume_in_child() -> None:
    """The thread that has paused it does not exist in a forked child."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


os.register_at_fork(after_in_child=_resume_in_child)
