"""`tw.get` and `tw.Store` by themselves, and two experiments: key by key, and merging."""

import resource
from collections.abc import Iterator
from typing import Any

import torch

import tensorway as tw
from tensorway.cli._common.errors import CommandError, one_line
from tensorway.cli._common.units import KIB
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._hosts import Link, host_count, start_reader, start_source
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Result, Skipped, hosts_in_words
from tensorway_bench._harness._sampling import errors_naming
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._store import _names as names
from tensorway_bench._suites._store._endpoints import (
    Call,
    End,
    distinct_rows,
    kernel_counts,
    labels,
    series,
)
from tensorway_bench._suites._store._rows import Field, keys


class Direct(End):
    def lend(self, field: Field) -> list[tw.Ref]:
        rows = field.fill(self.source(field.size * field.count), range(field.count))
        self._refs = [tw.put(row, copy=False) for row in rows]
        return self._refs

    def keep(self, field: Field) -> tw.Store:
        # The index counts towards the capacity too.
        self._store = tw.Store((field.size + KIB) * field.count)
        for rows, batch in self.pieces(field):
            self._store.put(batch, keys=keys(rows))
        return self._store

    def withdraw(self) -> None:
        for ref in self.__dict__.pop("_refs", ()):
            ref.release()
        if store := self.__dict__.pop("_store", None):
            store.close()
        self.free()

    def hold(self, offer: Any) -> None:
        self._offer = offer

    def get(self, field: Field, rows: list[int]) -> float:
        refs = [self._offer[row] for row in rows]
        return self.timed(lambda: tw.get(refs), field, rows)

    def store(self, field: Field, rows: list[int]) -> float:
        wanted = keys(rows)
        return self.timed(lambda: self._offer.get(wanted, batch="jagged"), field, rows)

    def by_key(self, field: Field, rows: list[int]) -> float:
        wanted = keys(rows)
        return self.timed(lambda: list(map(self._offer.get, wanted)), field, rows)

    def merged(self, field: Field, rows: list[int]) -> float:
        """One batched get, and then the merge that TransferQueue's key-value backends make."""
        wanted = keys(rows)

        def get() -> torch.Tensor:
            try:
                return torch.nested.as_nested_tensor(self._offer.get(wanted), layout=torch.jagged)
            except RuntimeError as error:
                raise CommandError(one_line(error).rpartition("Allocator: ")[2]) from None

        return self.timed(get, field, rows)

    def cap(self, room: int | None) -> None:
        """Limits the private memory that this process may add, until it is called with ``None``."""
        self.free()
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        soft = hard if room is None else kernel_counts()["VmData"] + room
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _by_name(process: Process[Direct]) -> Call:
    return lambda method, *args: process.call(getattr(Direct, method), *args)


def run(plan: Plan, link: Link | None) -> Iterator[Result]:
    if not set(names.DIRECT) & set(plan.peers):
        return
    hosts = host_count(link)
    with start_source(link, Direct) as source, start_reader(link, Direct) as reader:
        ends = _by_name(source), _by_name(reader)
        for case in plan.cases:
            plan.say(f"{hosts_in_words(hosts)}, {names.PLAIN}, {case}")
            is_large = case.nbytes > names.LARGEST_COMPARED
            if is_large and link:
                continue
            for group in names.DIRECT[:1], names.DIRECT[1 : 2 if is_large else None]:
                if peers := [peer for peer in group if peer in plan.peers]:
                    yield from _run_case(plan, hosts, case, peers, ends)


def _run_case(
    plan: Plan, hosts: int, case: Case, peers: list[str], ends: tuple[Call, Call]
) -> Iterator[Result]:
    (source, reader), lent = ends, peers == ["get"]
    field = Field(case.size, distinct_rows(case, lent), seed=case.size)
    if field.count == 0:
        yield Skipped(peers[0], f"{case} does not fit in this host's free memory")
        return
    reader("hold", source("lend" if lent else "keep", field))
    for peer in peers:
        reading = names.MERGE_EXTRA if peer == "merged" else names.EXTRA
        with errors_naming(peer, case):
            like = labels(hosts, case, peer, names.PLAIN)
            yield from series(like, field, ends, peer, plan.repeats, reading)
    if "merged" in peers and hosts == 1 and case.nbytes == names.LARGEST_COMPARED:
        for peer in "store", "merged":
            reader("cap", case.nbytes * 3 // 2)
            try:
                like = labels(hosts, case, peer, names.CAPPED)
                yield from series(like, field, ends, peer, plan.repeats, "")
            except CommandError as error:
                yield Skipped(peer, f"{case}, {names.CAPPED}: {error}")
            reader("cap", None)
    source("withdraw")
