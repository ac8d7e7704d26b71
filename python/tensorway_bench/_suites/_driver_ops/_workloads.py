"""Sets each peer up for each kind of work, and has the peers take turns."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.dag import InputNode, MultiOutputNode
from ray.experimental import collective as ray_collective
from ray.experimental.channel.cpu_communicator import CPUCommunicator
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.local_ray import local_ray, result, start_actor
from tensorway.cli._common.units import MIB
from tensorway.ray import collective, dag
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Host
from tensorway_bench._harness._results import Result, Timing
from tensorway_bench._harness._sampling import Contender, runs_per_turn, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites import _driver_ops as names
from tensorway_bench._suites._driver_ops._actor import Rank
from tensorway_bench._suites._ray._node import Node

_OURS = ("tensorway", "tensorway_communicator", "no_collective", "to_one_host")
_ROUNDS = 3
_ITEM = 4
_MOST_RUNS_PER_TURN = 32
_JOIN_SECONDS = 120
_RUN_SECONDS = 600
_seeds = itertools.cycle(range(100_003))


@dataclass(frozen=True)
class _Peer:
    """`timed` makes one run, after which each actor in `sums` holds the sum of those ranks."""

    senders: Sequence[Any]
    sums: dict[Any, tuple[int, ...]]
    timed: Callable[[], float]

    def turn(self, case: Case) -> list[float]:
        count = case.size // _ITEM
        seeds = list(itertools.islice(_seeds, min(runs_per_turn(case), _MOST_RUNS_PER_TURN)))
        result([actor.prepare.remote(count, seeds) for actor in self.senders])
        seconds = [self.timed() for _ in seeds]
        result([actor.check.remote(count, seeds, ranks) for actor, ranks in self.sums.items()])
        return seconds


def run(plan: Plan) -> Iterator[Result]:
    if any(case.count > 1 or case.size % _ITEM for case in plan.cases):
        raise CommandError("driver: --sizes takes single tensors of whole float32s")
    plan.say("starting Ray")
    hosts = plan.hosts[: max(plan.host_counts)]
    with local_ray(hosts[0].address if hosts else None), ExitStack() as stack:
        if 1 in plan.host_counts:
            yield from _on_one_host(plan)
        if len(hosts) > 1:
            yield from _between_hosts(plan, _spread(hosts, stack))


def _on_one_host(plan: Plan) -> Iterator[Result]:
    plan.say("starting actors")
    # Ray's peers need actors of their own, which have never used a direct transport.
    pairs = {
        direct: [_start(rank, direct=direct) for rank in range(2)]
        for direct in {peer in _OURS for peer in plan.peers}
    }
    in_graph = ["tensorway_communicator", "cpu_communicator", "no_collective"]
    largest = max(case.nbytes for case in plan.cases)
    rivals = set(plan.peers) - {"tensorway"}
    for work, peers, set_up in (
        (names.GRAPH_ALLREDUCE, in_graph, _graph_allreduce),
        (names.GRAPH_EDGE, ["ray_channel"], partial(_graph_edge, largest)),
        (names.REF_ALLREDUCE, ["gloo"], _ref_allreduce),
    ):
        if rivals and rivals.isdisjoint(peers):
            continue
        # An idle graph's actors spin on their channels, so only one graph lives at a time.
        rounds, found = min(_ROUNDS, plan.repeats), dict[tuple[Case, str], Timing]()
        share = replace(plan, repeats=math.ceil(plan.repeats / rounds))
        for peer in [peer for peer in ("tensorway", *peers) if peer in plan.peers] * rounds:
            with set_up(peer, pairs[peer in _OURS]) as ready:
                for timing in _measure(share, 1, work, {peer: ready}):
                    earlier = found.get(key := (timing.case, peer))
                    seconds = earlier.seconds if earlier else ()
                    found[key] = replace(timing, seconds=seconds + timing.seconds)
        yield from sorted(found.values(), key=lambda timing: plan.cases.index(timing.case))
    for actor in itertools.chain(*pairs.values()):
        ray.kill(actor)


def _between_hosts(plan: Plan, actors: list[Any]) -> Iterator[Result]:
    source, *others = actors

    def to(receivers: list[Any]) -> _Peer:
        timed = partial(
            _on_refs, [source], receivers, lambda r: collective.broadcast(r[0], receivers)
        )
        return _Peer([source], dict.fromkeys(receivers, (0,)), timed)

    for count in plan.host_counts:
        if count > 1:
            peers = {"tensorway": to(others[: count - 1]), "to_one_host": to(others[:1])}
            chosen = {name: peer for name, peer in peers.items() if name in plan.peers}
            yield from _measure(plan, count, names.REF_BROADCAST, chosen)


def _measure(plan: Plan, hosts: int, work: str, peers: dict[str, _Peer]) -> Iterator[Timing]:
    for case in plan.cases:
        plan.say(f"{work}, {case}")
        contenders = [
            Contender(
                name,
                "warm",
                partial(peer.turn, case),
                warm_ups=2,
                moves_value=name != "no_collective",
            )
            for name, peer in peers.items()
        ]
        for timing in take_turns(hosts, case, contenders, plan.repeats):
            yield replace(timing, work=work)


@contextmanager
def _graph_allreduce(peer: str, actors: list[Any]) -> Iterator[_Peer]:
    with InputNode() as trigger:
        nodes: list[Any] = [actor.send.bind(trigger) for actor in actors]
    sums: dict[Any, tuple[int, ...]] = dict.fromkeys(actors, (0, 1))
    if peer == "tensorway":
        nodes = dag.allreduce.bind(nodes)
    elif peer == "no_collective":
        sums = {actor: (rank,) for rank, actor in enumerate(actors)}
    else:
        ours = peer == "tensorway_communicator"
        transport = dag.Communicator(actors) if ours else CPUCommunicator(2, actors)
        nodes = ray_collective.allreduce.bind(nodes, transport=transport)
    with _compiled([a.receive.bind(node) for a, node in zip(actors, nodes, strict=True)]) as timed:
        yield _Peer(actors, sums, timed)


@contextmanager
def _graph_edge(largest: int, peer: str, actors: list[Any]) -> Iterator[_Peer]:
    ours = peer == "tensorway"
    # After a large value, Ray's teardown of its own channel ends only when the reader is killed.
    sender, receiver = actors[0], actors[1] if ours else _start(1, direct=False)
    with InputNode() as trigger:
        node = sender.send.bind(trigger)
    node = dag.direct(node) if ours else node.with_tensor_transport()
    # One buffer that never has to grow stays warm.
    options = {} if ours else {"_buffer_size_bytes": largest + MIB, "_max_inflight_executions": 1}
    with _compiled([receiver.receive.bind(node)], **options) as timed:
        try:
            yield _Peer([sender], {receiver: (0,)}, timed)
        finally:
            if not ours:
                ray.kill(receiver)


@contextmanager
def _compiled(outputs: list[Any], **options: Any) -> Iterator[Callable[[], float]]:
    graph = MultiOutputNode(outputs).experimental_compile(**options)
    try:
        yield partial(_time, lambda: result(graph.execute(None)))
    finally:
        graph.teardown()


@contextmanager
def _ref_allreduce(peer: str, actors: list[Any]) -> Iterator[_Peer]:
    """Gloo works in place, within one task on each actor."""
    if peer == "gloo":
        result([actor.join_gloo.remote(2) for actor in actors])
        timed = partial(_time, lambda: result([actor.gloo_allreduce.remote() for actor in actors]))
    else:
        timed = partial(_on_refs, actors, actors, lambda refs: collective.allreduce(refs, actors))
    yield _Peer(actors, dict.fromkeys(actors, (0, 1)), timed)


def _on_refs(
    senders: list[Any], receivers: list[Any], call: Callable[[list[Any]], list[Any]]
) -> float:
    """From the call, on refs that are ready, until the driver knows that every result is."""
    refs = _ready([actor.send.options(tensor_transport="tensorway").remote() for actor in senders])
    start = time.perf_counter()
    results = _ready(call(refs))
    seconds = time.perf_counter() - start
    result([actor.receive.remote(ref) for actor, ref in zip(receivers, results, strict=True)])
    return seconds


def _ready(refs: list[Any]) -> list[Any]:
    if ray.wait(refs, num_returns=len(refs), timeout=_RUN_SECONDS, fetch_local=False)[1]:
        raise CommandError(f"no result after {_RUN_SECONDS} s")
    return refs


def _time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _start(rank: int, *, direct: bool, host: Host | None = None, node: str | None = None) -> Any:
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    if host:
        env["TENSORWAY_INTERFACES"] = host.interface
    if not direct:
        # With this, Ray's CPUCommunicator is spared two copies of each tensor.
        env["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "1"
    place = NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), False)
    return start_actor(Rank, rank, direct=direct, env=env, scheduling_strategy=place)


def _spread(hosts: Sequence[Host], stack: ExitStack) -> list[Any]:
    """Starts a Ray node on each other host, and returns an actor on every host."""
    nodes: list[Any] = []
    # One at a time: nodes that share a temporary folder would race for their sockets' names.
    for count, host in enumerate(hosts[1:], 2):
        process = stack.enter_context(host.start(Node))
        process.call(Node.join, ray.get_runtime_context().gcs_address, host.address)
        deadline = time.monotonic() + _JOIN_SECONDS
        while len(nodes := ray.nodes()) < count:  # type: ignore[no-untyped-call]
            process.call(Node.check)
            if time.monotonic() > deadline:
                raise CommandError(f"the node on {host.address} did not join in {_JOIN_SECONDS} s")
            time.sleep(0.1)
    ids = {node["NodeManagerAddress"]: node["NodeID"] for node in nodes}
    return [
        _start(rank, direct=True, host=host, node=ids[host.address])
        for rank, host in enumerate(hosts)
    ]
