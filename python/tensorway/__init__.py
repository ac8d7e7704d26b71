"""Moves tensors directly between processes, at memory speed.

    import tensorway as tw

    ref = tw.put(model.state_dict())       # in one process
    tw.get(ref, out=model.state_dict())    # in any other, on any host
    ref.release()

For Ray's ``tensor_transport="tensorway"``, see :mod:`tensorway.ray`.
"""

from tensorway._collective.group import Group
from tensorway._collective.work import Work
from tensorway._errors import (
    CapacityError,
    ConfigError,
    DeadlineError,
    Error,
    MismatchError,
    PeerLostError,
    ReleasedError,
    UnreachableError,
)
from tensorway._merge import merge
from tensorway._native import VERSION as _VERSION
from tensorway._ref import Ref
from tensorway._runtime.settings import configure
from tensorway._stats import stats, trim
from tensorway._store.store import Store
from tensorway._sync.stream import Stream
from tensorway._sync.versions import Versions
from tensorway._transfer import get, get_async, put
from tensorway._values.shards import Shard

__version__: str = _VERSION

__all__ = [
    "CapacityError",
    "ConfigError",
    "DeadlineError",
    "Error",
    "Group",
    "MismatchError",
    "PeerLostError",
    "Ref",
    "ReleasedError",
    "Shard",
    "Store",
    "Stream",
    "UnreachableError",
    "Versions",
    "Work",
    "configure",
    "get",
    "get_async",
    "merge",
    "put",
    "stats",
    "trim",
]
