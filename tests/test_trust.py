"""Only the holder of a ref is served, and its secret shows nowhere."""

import base64
import os
import socket

import pytest
from processes import kept
from samples import MIB, is_noise, noise
from test_settings import logged, start_log

import tensorway as tw


def fields(ref):
    """The format version, the source's id and its secret, with which every ref starts."""
    data = base64.urlsafe_b64decode(ref.to_token().removeprefix("tw:") + "==")
    return data[:2], data[2:18], data[18:50]


def connect(ref):
    stranger = socket.socket(socket.AF_UNIX)
    stranger.settimeout(60)
    stranger.connect(f"\0tensorway-{fields(ref)[1].hex()}")
    return stranger


def everything_from(stranger):
    said = b""
    try:
        while more := stranger.recv(4096):
            said += more
    except ConnectionResetError:
        pass
    return said


def test_a_connection_without_the_secret_gets_nothing(spawn):
    ref = spawn()(lambda: tw.put(noise(1, MIB)))
    version, _, secret = fields(ref)
    with connect(ref) as silent, connect(ref) as wrong, connect(ref) as other:
        other.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert everything_from(other) == b""

        wrong.sendall(b"TWAY" + version + os.urandom(16))
        challenge = wrong.recv(54, socket.MSG_WAITALL)
        assert len(challenge) == 54 and secret not in challenge
        wrong.sendall(challenge[22:])
        assert everything_from(wrong) == b""

        assert is_noise(tw.get(ref), 1, MIB)
        silent.shutdown(socket.SHUT_WR)
        assert everything_from(silent) == b""


def test_a_peer_of_another_format_version_is_told_ours_and_no_more():
    with tw.put(0) as ref, connect(ref) as stranger:
        stranger.sendall(b"TWAY\xff\x7f" + os.urandom(16))
        answer = everything_from(stranger)
    assert answer[:6] == b"TWAY" + fields(ref)[0] and len(answer) == 54


def test_the_secret_is_in_no_repr_error_statistic_or_log(spawn):
    source, reader = spawn(log="debug"), spawn(log="debug")
    source(start_log)
    reader(start_log)
    ref = source(lambda: tw.put(noise(2, MIB), copy=False, label="weights"))
    reader(tw.get, ref)
    connect(ref).close()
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
