"""How each backend of TransferQueue is set up to do its best."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway.cli._common.units import GIB, MIB

# Without netifaces, TransferQueue finds no address of its own for Yuanrong in a private network.
_MODULES = {"yuanrong": ("yr", "netifaces"), "mooncake": ("mooncake",)}
_START_SECONDS = 30


def why_absent(peer: str) -> str | None:
    return why_missing("bench-store", *_MODULES.get(peer, ()))


@contextmanager
def config(peer: str, hosts: int, room: int) -> Iterator[dict[str, Any]]:
    """TransferQueue's `backend` section, for batches of up to `room` bytes."""
    room = max(2 * room, GIB)  # The peers free what has been cleared a little later.
    if peer == "tensorway":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        yield _section("Tensorway", capacity=memory)
    elif peer == "simple":
        yield _section("SimpleStorage", num_data_storage_units=2 * hosts)
    elif peer == "yuanrong":
        yield _section(
            "Yuanrong",
            ds_max_workers=len(os.sched_getaffinity(0)),
            worker_args=f"--shared_memory_size_mb {2 * room // MIB}",
        )
    else:
        with _mooncake_master() as address:
            yield _section(
                "MooncakeStore",
                auto_init=False,
                metadata_server="P2PHANDSHAKE",
                master_server_address=address,
                global_segment_size=room,
            )


def _section(name: str, **options: object) -> dict[str, Any]:
    return {"storage_backend": name, name: options}


@contextmanager
def _mooncake_master() -> Iterator[str]:
    """Our own, since TransferQueue would first end every process of that name on the host."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--rpc_address={host}", f"--rpc_port={port}", "--eviction_high_watermark_ratio=1.0"
    try:
        master = subprocess.Popen(
            ["mooncake_master", *flags, "--default_kv_lease_ttl=999999", "--eviction_ratio=0.0"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise CommandError(f"cannot run mooncake_master: {error.strerror}") from error
    try:
        ends = time.monotonic() + _START_SECONDS
        while not _is_listening(host, port):
            if master.poll() is not None or time.monotonic() > ends:
                raise CommandError("mooncake_master did not start")
            time.sleep(0.05)
        yield f"{host}:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(master.pid, signal.SIGKILL)
        master.wait()


def _is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
