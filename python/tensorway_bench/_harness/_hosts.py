"""The second host, and the network between it and this one."""

import fcntl
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from tensorway.cli._common.errors import CommandError
from tensorway_bench._harness._process import Process

T = TypeVar("T")

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")


@dataclass(frozen=True)
class Host:
    """One end of the measured network. `prefix` runs a program there."""

    prefix: tuple[str, ...]
    address: str
    interface: str

    def start(self, make: Callable[[], T]) -> Process[T]:
        return Process(make, self.prefix, {"TENSORWAY_INTERFACES": self.interface})


@dataclass(frozen=True)
class Link:
    """Values always move from a source `there` to a reader `here`."""

    here: Host
    there: Host


def host_count(link: Link | None) -> int:
    return 2 if link else 1


def start_source(link: Link | None, make: Callable[[], T]) -> Process[T]:
    return link.there.start(make) if link else Process(make)


def start_reader(link: Link | None, make: Callable[[], T]) -> Process[T]:
    return link.here.start(make) if link else Process(make)


def find_link(prefix: tuple[str, ...], address: str) -> Link:
    """Finds both ends of the route between `address` and the host that `prefix` reaches."""
    here = Host((), address, _interface_with(address))
    with Process(_Router, prefix) as remote:
        there = Host(prefix, *remote.call(_Router.towards, address))
    if there.address == address:
        raise CommandError(f"--remote reaches a host that also has {address}, not a second one")
    return Link(here, there)


class _Router:
    def towards(self, address: str) -> tuple[str, str]:
        """The address and interface from which this host reaches `address`. It sends nothing."""
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((address, 9))
            except OSError as error:
                raise CommandError(
                    f"the remote host cannot reach {address}: {error.strerror}"
                ) from error
            own = probe.getsockname()[0]
        return own, _interface_with(own)


def _interface_with(address: str) -> str:
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(name.encode(), b""))
                found[socket.inet_ntoa(_IFREQ.unpack(reply)[1])] = name
    if address not in found:
        raise CommandError(f"no interface has the address {address}; there are {', '.join(found)}")
    return found[address]
