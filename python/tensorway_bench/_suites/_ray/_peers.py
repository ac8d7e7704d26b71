"""The ways of making a hop, and the environment in which each does best."""

import os
from dataclasses import dataclass

from tensorway_bench._harness._hosts import Host


@dataclass(frozen=True)
class Peer:
    """Peers of one `family` share a pair of actors. No `transport` means the object store."""

    family: str
    transport: str | None


# The stores need actors of their own: once an actor has used any direct transport, Ray pickles
# its ordinary tensors a second time, and loses the zero-copy path.
PEERS = {
    "tensorway": Peer("tensorway", "tensorway"),
    "tensorway_lend": Peer("tensorway", "tensorway_lend"),
    "tensorway_copy": Peer("tensorway", "tensorway_copy"),
    "gloo": Peer("gloo", "gloo"),
    "nixl": Peer("nixl", "nixl"),
    "object_store": Peer("object_store", None),
    "zero_copy_store": Peer("zero_copy_store", None),
}


@dataclass(frozen=True)
class Work:
    """What happens to the value of a hop, and the peers that are measured doing it."""

    name: str = ""
    readers: int = 1
    writes: bool = False
    peers: tuple[str, ...] = tuple(PEERS)


FAN_OUT = Work("4 readers", readers=4, peers=("tensorway", "tensorway_copy", "zero_copy_store"))
# The zero-copy store's results must not be written.
WRITE = Work("the reader writes it all", writes=True, peers=("tensorway", "tensorway_copy"))


def environment(family: str, host: Host | None) -> dict[str, str]:
    """The variables of an actor on one of two hosts, or on the only one."""
    env = {
        "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": str(int(family == "zero_copy_store")),
        "GLOO_SOCKET_IFNAME": host.interface if host else "lo",
    }
    if host:
        # Without UCX_TLS, two network namespaces of one machine look like one host to UCX.
        # The user's own values win, so that a run can compare other paths, such as RDMA.
        defaults = {
            "TENSORWAY_INTERFACES": host.interface,
            "UCX_NET_DEVICES": host.interface,
            "UCX_TLS": "tcp",
        }
        env |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    return env
