"""The counters by path, in `stats()` and as Prometheus reads them from a Ray node."""

import os
import resource
import time
import urllib.request

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import tensorway as tw
from support.cluster import TIMEOUT, run, start_worker
from support.samples import MIB, noise


def read_by_every_path(near, far, gone):
    for ref in near, near, far, tw.put(noise(0, 100), label="a label"):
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
        (sample.name, sample.labels["path"]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("ray_tensorway") and sample.labels["WorkerId"] == worker
    }


@pytest.mark.slow
def test_an_actors_counters_reach_its_nodes_prometheus_page(cluster, spawn):
    actor, over_tcp = start_worker(), spawn(transports="tcp")
    far, gone = over_tcp(lambda: (tw.put(noise(2, MIB)), tw.put(0)))
    gone.release()
    paths, worker = run(actor, read_by_every_path, spawn()(put_without_a_ring), far, gone)
    counts = {path: (c.transfers, c.nbytes, c.errors, c.fallbacks) for path, c in paths.items()}
    assert counts == {"local": (1, 100, 0, 0), "shm": (2, 6 * MIB, 0, 2), "tcp": (2, MIB, 1, 0)}

    wanted = {
        (f"ray_tensorway_{name.removeprefix('n')}_total", path): pytest.approx(total)
        for path, counters in paths.items()
        for name, total in vars(counters).items()
        if total
    }
    ends = time.monotonic() + TIMEOUT
    while (scraped := scrape(worker)) != wanted and time.monotonic() < ends:
        time.sleep(1)
    assert scraped == wanted
    ray.kill(actor)
