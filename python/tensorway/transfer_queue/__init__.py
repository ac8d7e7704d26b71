"""Tensorway as a storage backend of TransferQueue.

    import transfer_queue as tq
    from omegaconf import OmegaConf

    import tensorway.transfer_queue

    tq.init(OmegaConf.create({"backend": {"storage_backend": "Tensorway"}}))

Importing this package registers the backend. Before ``ray.init``, it also calls
:func:`tensorway.ray.enable`, so that an actor may be the first to call ``tq.init``.
"""

from tensorway import _compat

try:
    import safetensors as _safetensors  # noqa: F401
    import transfer_queue as _transfer_queue
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"tensorway.transfer_queue needs {_error.name}; "
        f"run: pip install 'tensorway[transfer-queue]'",
        name=_error.name,
    ) from _error

_compat.require_version("TransferQueue", _transfer_queue.__version__)

from tensorway.transfer_queue._startup import register as _register  # noqa: E402

_register()

__all__: list[str] = []
