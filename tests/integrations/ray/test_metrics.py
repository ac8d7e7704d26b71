"""The counters and gauges, in `stats()` and as Prometheus reads them from a Ray node."""

import os
import resource
import time
import urllib.request
from unittest.mock import ANY

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import tensorway as tw
from support.cluster import POOL_LIMIT, TIMEOUT, run, start_fresh_worker
from support.processes import kept
from support.ranks import free_address
from support.samples import MIB, noise


def broadcast(rank, address):
    with tw.Group(rank, 2, address, timeout=TIMEOUT) as group:
        group.broadcast(noise(rank, 5000), 0)


def read_by_every_path(near, far, gone):
    kept["live"] = tw.put(noise(0, 100), label="a label")
    kept["store"] = tw.Store("1MiB")
    for ref in near, near, far, kept["live"]:
        tw.get(ref)
    with pytest.raises(tw.ReleasedError):
        tw.get(gone)
    return tw.stats().paths, ray.get_runtime_context().get_worker_id()


def put_without_a_ring():
    ref = tw.put(noise(1, 3 * MIB), copy=False, label="a label")
    # It leaves a descriptor for a connection, and none for a ring.
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with pytest.raises(OSError):
        while True:
            last = os.dup(0)
    os.close(last)
    return ref


def scrape(worker):
    head = next(node for node in ray.nodes() if "host1" in node["Resources"])
    url = f"http://{head['NodeManagerAddress']}:{head['MetricsExportPort']}/metrics"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    # This process started the cluster, and shows its token as Ray's own clients do.
    request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
    with direct.open(request, timeout=TIMEOUT) as reply:
        text = reply.read().decode()
    assert "a label" not in text
    return {
        (sample.name, sample.labels.get("path") or None): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("ray_tensorway") and sample.labels["WorkerId"] == worker
    }


@pytest.mark.slow
def test_an_actors_counters_reach_its_nodes_prometheus_page(cluster, spawn):
    actor, over_tcp = start_fresh_worker(), spawn(transports="tcp")
    far, gone = over_tcp(lambda: (tw.put(noise(2, MIB)), tw.put(0)))
    gone.release()
    paths, worker = run(actor, read_by_every_path, spawn()(put_without_a_ring), far, gone)
    counts = {path: (c.transfers, c.nbytes, c.errors, c.fallbacks) for path, c in paths.items()}
    assert counts == {"local": (1, 100, 0, 0), "shm": (2, 6 * MIB, 0, 2), "tcp": (2, MIB, 1, 0)}

    over_tcp.start(broadcast, 0, address := free_address())
    run(actor, broadcast, 1, address)
    over_tcp.result()
    paths = run(actor, lambda: tw.stats().paths)
    assert paths["tcp"].collective_nbytes == 5000

    wanted = {
        (f"ray_tensorway_{name.replace('nbytes', 'bytes')}_total", path): pytest.approx(total)
        for path, counters in paths.items()
        for name, total in vars(counters).items()
        if total
    }
    gauges = {
        "live_values": 1,
        "live_bytes": 100,
        "pool_used_bytes": run(actor, lambda: tw.stats().pool.used),
        "pool_reserved_bytes": ANY,  # It falls as idle memory is given back.
        "pool_limit_bytes": POOL_LIMIT,
        "store_capacity_bytes": MIB,
    }
    wanted |= {(f"ray_tensorway_{name}", None): level for name, level in gauges.items()}
    ends = time.monotonic() + TIMEOUT
    while (scraped := scrape(worker)) != wanted and time.monotonic() < ends:
        time.sleep(1)
    assert scraped == wanted
    ray.kill(actor)
