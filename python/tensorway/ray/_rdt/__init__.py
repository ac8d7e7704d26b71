"""Tensorway's transports for Ray Direct Transport (RDT). Importing this package loads no torch.

Ray's own scheme has the caller push tensors to an actor ahead of a task. That reaches only
positional arguments, and hands a process its own original tensors. Here the Ray object itself
carries the ticket of its tensors, and whoever deserializes it fetches a private copy.

    source    puts the tensors of a returned value, and releases them when Ray frees the ref
    reader    fetches them wherever Ray deserializes the value
    prefetch  fetches a task's argument while its actor is still busy
    targets   keeps what `set_target_for_ref` and `set_target_device_for_ref` have named
    caller    wraps what Ray does with the refs themselves

Every wrapper passes other objects and other transports on to Ray's own code.
"""

from tensorway._compat.ray import backports, hooks, rdt
from tensorway.ray._rdt import caller, reader, source, targets

if hooks.supports("transport"):
    rdt.create_manager()
    backports.mend_manager(source.COPIES)
    for _module in source, reader, targets, caller:
        _module.install()
