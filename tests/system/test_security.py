"""Only the holder of a ref is served, strangers cost next to nothing, and the secret never shows.

Every connection here is to a source that the test has started.
"""

import base64
import contextlib
import os
import pickle
import resource
import socket
import sys
import threading
from collections import deque
from pathlib import Path

import pytest

import tensorway as tw
from support.observe import logged, memory, start_log
from support.processes import eventually, kept
from support.samples import MIB, is_noise, noise

MAX_STRANGERS = 256
HELLO = 54


def fields(ref):
    """The format version, the source's id and its secret, with which every ref starts."""
    data = base64.urlsafe_b64decode(ref.to_token().removeprefix("tw:") + "==")
    return data[:2], data[2:18], data[18:50]


def unix_address(ref):
    return f"\0tensorway-{fields(ref)[1].hex()}"


def tcp_address():
    """Where this process listens, if that is on loopback alone."""
    own = {os.readlink(fd.path) for fd in os.scandir("/proc/self/fd")}
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines())
    (port,) = (row[1][-4:] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own)
    return "127.0.0.1", int(port, 16)


def connect(address):
    stranger = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    stranger.connect(address)
    stranger.settimeout(60)
    return stranger


def everything_from(stranger):
    said = b""
    try:
        while more := stranger.recv(4096):
            said += more
    except ConnectionResetError:
        pass
    return said


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@pytest.fixture(params=["shm", "tcp"])
def served(request, spawn):
    """A source that notes any unpickling, its ref, and its address."""

    def serve():
        kept["unpickled"] = []
        sys.addaudithook(
            lambda event, args: event == "pickle.find_class" and kept["unpickled"].append(args)
        )
        return tw.put(noise(1, MIB), copy=False)

    source = spawn(transports=request.param, interfaces="127.0.0.1")
    ref = source(serve)
    return source, ref, unix_address(ref) if request.param == "shm" else source(tcp_address)


def test_a_connection_without_the_secret_gets_no_data_and_causes_no_unpickling(served):
    source, ref, address = served
    preamble, bait = b"TWAY" + fields(ref)[0], pickle.dumps(os.getloadavg)
    refusal = preamble + bytes(HELLO - len(preamble))
    for said, answer in [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b""),
        (len(bait).to_bytes(4, "little") + bait, b""),
        (preamble + os.urandom(47), b""),
        (preamble + os.urandom(48) + len(bait).to_bytes(4, "little") + bait, refusal),
        # Another format version is told ours, however short its hello.
        (b"TWAY\xff\x7f", refusal),
    ]:
        with connect(address) as stranger:
            stranger.sendall(said)
            if not answer and said[:4] in (b"", b"TWAY"):
                stranger.shutdown(socket.SHUT_WR)
            assert everything_from(stranger) == answer, said
    assert is_noise(tw.get(ref), 1, MIB)
    assert not any("getloadavg" in names for names in source(lambda: kept["unpickled"]))


def test_thousands_of_strangers_hold_little_and_starve_no_peer(served, spawn):
    source, ref, address = served
    assert is_noise(tw.get(ref), 1, MIB)
    files, resident = descriptors(source.pid), memory(source.pid, "RssAnon")
    source(resource.setrlimit, resource.RLIMIT_NOFILE, (files + MAX_STRANGERS + 32,) * 2)
    source(resource.setrlimit, resource.RLIMIT_DATA, (memory(source.pid, "VmData") + 16 * MIB,) * 2)

    def crowd():
        """Keeps more connections open than the kernel's queue has places, and renews them."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        strangers, preamble = deque(), b"TWAY" + fields(ref)[0]

        def add():
            strangers.append(connect(address))
            with contextlib.suppress(ConnectionError):
                strangers[-1].send(preamble[: kept["made"] % 7])
            kept["made"] += 1

        def renew():
            while True:
                strangers.popleft().close()
                add()

        kept["made"] = 0
        while len(strangers) < min(5000, most - 100):
            add()
        threading.Thread(target=renew, daemon=True).start()

    readers, strangers = [spawn() for _ in range(3)], spawn()
    strangers(crowd)
    for reader in readers:
        assert is_noise(reader(tw.get, ref, timeout=10), 1, MIB)
        assert descriptors(source.pid) <= files + MAX_STRANGERS + 12
    made = strangers(lambda: kept["made"])
    eventually(lambda: strangers(lambda: kept["made"]) > made)
    assert memory(source.pid, "RssAnon") < resident + 4 * MIB
    strangers.kill()
    eventually(lambda: descriptors(source.pid) <= files + 12)


def test_the_longest_silent_stranger_makes_way(served):
    _, ref, address = served
    strangers = [connect(address) for _ in range(MAX_STRANGERS + 1)]
    try:
        assert everything_from(strangers[0]) == b"TWAY" + fields(ref)[0] + b"\xff" * 48
        strangers[1].setblocking(False)
        with pytest.raises(BlockingIOError):
            strangers[1].recv(1)
    finally:
        for stranger in strangers:
            stranger.close()


def test_a_source_with_no_descriptor_says_so_and_serves_again_once_it_has_one(served):
    def use_up_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        kept["files"] = []
        with pytest.raises(OSError):
            while True:
                kept["files"].append(os.dup(0))

    source, ref, _ = served
    source(start_log)
    source(use_up_descriptors)
    with pytest.raises(tw.CapacityError, match=r"no room for another connection.*ulimit -n"):
        tw.get(ref)
    assert len(logged(source, "WARNING", "peers are being turned away")) == 1
    source(lambda: [os.close(fd) for fd in kept["files"]])
    assert is_noise(tw.get(ref), 1, MIB)


def test_the_secret_is_in_no_repr_error_statistic_or_log(spawn):
    source, reader = spawn(log="debug"), spawn(log="debug")
    source(start_log)
    reader(start_log)
    ref = source(lambda: tw.put(noise(2, MIB), copy=False, label="weights"))
    reader(tw.get, ref)
    connect(unix_address(ref)).close()
    logged(source, "DEBUG", "dropped a connection")
    shown = [ref, str(ref), source(tw.stats), source(lambda: kept["log"])]
    source.kill()
    with pytest.raises(tw.PeerLostError) as raised:
        reader(tw.get, ref)
    logged(reader, "DEBUG", "exited")
    text = repr([*shown, raised.value, reader(tw.stats), reader(lambda: kept["log"])])

    secret = fields(ref)[2]
    forms = secret.hex()[:16], str(list(secret))[1:24], ref.to_token()[30:60], repr(secret)[2:20]
    assert "weights" in text and not any(form in text for form in forms)
