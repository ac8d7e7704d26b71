"""Runs a task on each node that asks the node's processes, and names them from Ray's tables."""

import json
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway._compat.ray import cluster
from tensorway._stats import Counters, LiveRef, Memory
from tensorway.cli._common.errors import CommandError, one_line
from tensorway.cli._common.running_ray import joined, living_nodes
from tensorway.cli._status import _host
from tensorway.cli._status._report import Cluster, Node, Process

# How long a node may take to start a worker. Ray itself gives up on one after this long.
_START_SECONDS = 60


def survey(address: str, timeout: float) -> Cluster:
    if "://" in address:
        raise CommandError(
            f"{address!r} is the address of Ray Client or the dashboard; run this on a node of "
            "the cluster, with --address HOST:PORT or --address auto"
        )
    with joined(address, "--address"):
        nodes = [Node(name, id) for name, id in living_nodes().items()]
        known = cluster.processes()
        tasks = [_start(node, set(known[node.id]), timeout) for node in nodes]
        limit = _START_SECONDS + timeout
        ready = set(ray.wait(tasks, num_returns=len(tasks), timeout=limit)[0])
        for node, task in zip(nodes, tasks, strict=True):
            if task not in ready:
                node.error = f"no answer in {limit:g} s; the node may be frozen"
                continue
            try:
                answers = ray.get(task, timeout=_START_SECONDS)
            except RayError as error:
                node.error = f"no worker could ask its processes: {one_line(error)}"
                continue
            node.processes = [_process(each, known[node.id][each.ancestor]) for each in answers]
            node.processes.sort(key=lambda process: process.pid)
        return Cluster(nodes)


def _start(node: Node, pids: set[int], timeout: float) -> Any:
    options: dict[str, Any] = {
        "num_cpus": 0,
        "max_retries": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False),
    }
    remote: Any = ray.remote(**options)
    return remote(_host.ask_all).remote(pids, timeout)


def _process(answer: _host.Answer, known: cluster.RayProcess) -> Process:
    child_of = None if answer.ancestor == answer.pid else answer.ancestor
    process = Process(answer.pid, *known, child_of, answer.error)
    if answer.report:
        report = json.loads(answer.report)
        process.memory = Memory(**report["memory"])
        process.paths = {path: Counters(**sums) for path, sums in report["paths"].items()}
        process.values = [LiveRef(**value) for value in report["values"]]
    return process
