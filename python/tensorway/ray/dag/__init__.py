"""Collectives and tensor edges for Ray's compiled graphs, on any actors.

    from tensorway.ray import dag

    with InputNode() as inp:
        computes = [w.send_tensor.bind(inp[i]) for i, w in enumerate(workers)]
        results = dag.broadcast.bind(computes[0], computes)
        graph = MultiOutputNode([w.recv_tensor.bind(r) for w, r in zip(workers, results)])
    compiled = graph.experimental_compile()

Each ``bind`` takes one node from each actor, and returns one for each, all of which the graph
must use. The collectives do what those of :mod:`tensorway.ray.collective` do.
"""

from tensorway._compat.ray import hooks as _hooks

_hooks.require("dag")

from tensorway.ray.dag._bind import (  # noqa: E402
    allgather,
    allreduce,
    broadcast,
    gather,
    reduce,
    reducescatter,
)
from tensorway.ray.dag._communicator import Communicator  # noqa: E402
from tensorway.ray.dag._direct import direct  # noqa: E402

__all__ = [
    "Communicator",
    "allgather",
    "allreduce",
    "broadcast",
    "direct",
    "gather",
    "reduce",
    "reducescatter",
]
