"""`ray.get` of a direct transport's refs: one for each key, and one for them all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import experimental

import tensorway as tw
from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._hosts import Link, host_count
from tensorway_bench._harness._results import Result, Skipped, hosts_in_words
from tensorway_bench._harness._sampling import errors_naming
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._store import _names as names
from tensorway_bench._suites._store._actors import pair
from tensorway_bench._suites._store._endpoints import Call, End, distinct_rows, labels, series
from tensorway_bench._suites._store._rows import Field


class Holder(End):
    _refs: list[Any]

    def offer(self, field: Field, count: int, transport: str, together: bool) -> list[Any]:
        """`count` rows, which repeat the field's. NIXL gets one block, registered ahead of time."""
        rows = field.fill(self.source(field.size * field.count), range(field.count))
        self._registered = [self._source] if transport == "nixl" else []
        for memory in self._registered:
            experimental.register_nixl_memory(memory)
        views = [rows[row % field.count] for row in range(count)]
        put: Any = ray.put
        return [
            put(value, _tensor_transport=transport) for value in ([views] if together else views)
        ]

    def withdraw(self) -> None:
        for memory in self._registered:
            experimental.deregister_nixl_memory(memory)
        self._registered = []
        self.free()

    def hold(self, refs: list[Any]) -> None:
        self._refs = refs

    def a_ref_a_key(self, field: Field, rows: list[int]) -> float:
        refs = self._refs[rows[0] :] + self._refs[: rows[0]]
        return self.timed(lambda: ray.get(refs), field, rows)

    def one_ref(self, field: Field, rows: list[int]) -> float:
        def get() -> list[torch.Tensor]:
            self._got = ray.get(self._refs[0])
            return list(self._got)

        seconds = self.timed(get, field, range(len(rows)))
        # Every run has the same contents, so none may be left for the next. A mapping leaves none,
        # and writing it would have this reader given copies.
        got, self._got = self._got, []
        for tensor in got if tw.stats().pool.mapped < len(got) * field.size else ():
            tensor.zero_()
        return seconds


def run(plan: Plan, link: Link | None, nodes: tuple[str, str]) -> Iterator[Result]:
    for peer in filter(plan.peers.__contains__, names.TRANSPORTS):
        if peer == "nixl" and (reason := why_missing("bench", "nixl")):
            yield Skipped(peer, reason)
            continue
        # NIXL's threads poll even when it is idle, so its actors live only while it is measured.
        with pair(Holder, link, nodes, direct=True) as ends:
            try:
                yield from _run_peer(plan, host_count(link), peer, ends)
            except CommandError as error:
                # NIXL's wheel installs on machines where its backends cannot start.
                if peer != "nixl" or "wrong result" in str(error):
                    raise
                yield Skipped(peer, str(error))


def _run_peer(plan: Plan, hosts: int, peer: str, ends: tuple[Call, Call]) -> Iterator[Result]:
    source, reader = ends
    for case in plan.cases:
        plan.say(f"{hosts_in_words(hosts)}, {peer}, {case}")
        is_large = case.nbytes > names.LARGEST_COMPARED
        if is_large and (peer != "rdt_lend" or hosts > 1):
            continue
        field = Field(case.size, distinct_rows(case, lent=True), seed=case.size)
        if field.count == 0:
            yield Skipped(peer, f"{case} does not fit in this host's free memory")
            continue
        works = {names.REFS: "a_ref_a_key"} | ({} if is_large else {names.ONE_REF: "one_ref"})
        for work, method in works.items():
            with errors_naming(peer, case):
                together = work == names.ONE_REF
                reader("hold", source("offer", field, case.count, names.TRANSPORTS[peer], together))
                like = replace(labels(hosts, case, peer, work), note=names.TRANSPORTS[peer])
                yield from series(like, field, ends, method, plan.repeats, "")
                reader("hold", [])
                source("withdraw")
