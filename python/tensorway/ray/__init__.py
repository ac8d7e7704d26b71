"""Tensorway as a transport of Ray Direct Transport.

    import ray
    import tensorway.ray

    tensorway.ray.enable()
    ray.init()

    @ray.remote
    class Trainer:
        @ray.method(tensor_transport="tensorway")
        def weights(self):
            return self.model.state_dict()

``"tensorway"`` takes a snapshot on return, so the actor may change its tensors at once, and so does
``"tensorway_copy"``. ``"tensorway_lend"`` serves them where they are, like Ray's own transports.
"""

from tensorway import _compat

try:
    import ray as _ray
    import wrapt as _wrapt  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"tensorway.ray needs {'wrapt' if _error.name == 'wrapt' else 'Ray'}; "
        "run: pip install 'tensorway[ray]'",
        name=_error.name,
    ) from _error

_compat.require_version("ray", _ray.__version__)

from tensorway.ray._startup import enable, setup  # noqa: E402
from tensorway.ray._store import offer_to_transfer_queue as _offer  # noqa: E402
from tensorway.ray._store import start_store  # noqa: E402

_offer()

__all__ = ["enable", "setup", "start_store"]
