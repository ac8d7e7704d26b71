"""The private name of tensordict. This module does not import tensordict."""

import sys

from tensorway._compat import require_names

ENTRIES = "_tensordict"
"""The attribute in which a TensorDict or a tensorclass keeps its entries."""


def require() -> None:
    """Call it once a value has one of tensordict's classes in it."""
    library = f"tensordict {getattr(sys.modules['tensordict'], '__version__', '')}"
    names = [f"tensordict:TensorDict.__init__/{ENTRIES}"]
    require_names("Sending a TensorDict", library, "tensordict 0.15", names)
