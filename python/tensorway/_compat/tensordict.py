"""The private names of tensordict. This module does not import tensordict."""

import copyreg
import sys
from typing import Any

from tensorway._compat import require_names

ENTRIES = "_tensordict"
"""The attribute in which a TensorDict or a tensorclass keeps its entries."""
_CONSOLIDATED = "_consolidated"
"""The attribute in which ``consolidate()`` keeps the one storage that the entries are views of."""


def require() -> None:
    """Call it once a value has one of tensordict's classes in it."""
    library = f"tensordict {getattr(sys.modules['tensordict'], '__version__', '')}"
    names = [f"tensordict:TensorDict.__init__/{ENTRIES}"]
    require_names("Sending a TensorDict", library, "tensordict 0.15", names)


def reduce(batch: Any, _buffers: object) -> Any:
    """Pickles a consolidated TensorDict by its entries, as any other is.

    Its own pickle has only the storage's bytes, of which no entry could be cast or got alone.
    """
    if _CONSOLIDATED not in vars(batch):
        return NotImplemented
    state = {name: held for name, held in batch.__getstate__().items() if name != _CONSOLIDATED}
    return copyreg.__newobj__, (type(batch),), state  # type: ignore[attr-defined]
