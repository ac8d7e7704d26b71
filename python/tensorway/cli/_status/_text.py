"""The report as tables, which stay short however many values there are."""

import re
from collections import Counter, defaultdict

from tensorway._errors import printable
from tensorway._stats import Counters, LiveRef, Memory
from tensorway.cli._common import terminal
from tensorway.cli._common.units import format_bytes
from tensorway.cli._status._report import Cluster, Node, Process

# The most rows of values for one process.
_MAX_ROWS = 5
_MAX_LABEL = 48
# Values whose labels differ only in their numbers and ids share a row.
_NUMBER = re.compile(r"\b[0-9a-f]{16,}\b|\d+")


def show(cluster: Cluster) -> None:
    console = terminal.console()
    for node in cluster.nodes:
        if node.error or not node.processes:
            console.print(
                f"Node {node.name}: {printable(node.error or 'nothing uses Tensorway')}\n"
            )
            continue
        table = terminal.table(
            f"Node {node.name}: {_summary(node)}",
            process="left",
            pid="right",
            job="left",
            values="right",
            size="right",
            memory="right",
            mapped="right",
            received="left",
        )
        values = terminal.table(
            "", process="left", pid="right", label="left", values="right", size="right", age="right"
        )
        for process in node.processes:
            name, pid = printable(_name(process)), str(process.pid)
            table.add_row(name, pid, process.job_id, *_totals(process))
            for at, row in enumerate(_value_rows(process)):
                values.add_row(*(("", "") if at else (name, pid)), *row)
        console.print(table)
        if values.rows:
            console.print(values)


def _held(memory: Memory) -> int:
    """Mapped results are left out, since their source counts the same pages."""
    return memory.pool_reserved + memory.kept + memory.store_used


def _summary(node: Node) -> str:
    held = sum(_held(process.memory) for process in node.processes if process.memory)
    count = len(node.processes)
    return f"{count} {'process holds' if count == 1 else 'processes hold'} {format_bytes(held)}"


def _name(process: Process) -> str:
    name = process.actor_class or {"worker": "task worker"}.get(process.kind, process.kind)
    if process.actor_name:
        name = f"{process.actor_name} ({name})"
    return name if process.child_of is None else f"child of {name}"


def _totals(process: Process) -> tuple[str, ...]:
    if (memory := process.memory) is None:
        return "", "", "", "", printable(process.error or "")
    return (
        f"{memory.values + memory.store_values:,}",
        format_bytes(memory.value_bytes + memory.store_used + memory.store_spilled),
        format_bytes(_held(memory)),
        format_bytes(memory.mapped),
        ", ".join(_traffic(path, sums) for path, sums in process.paths.items()),
    )


def _traffic(path: str, sums: Counters) -> str:
    troubles = Counter(failed=sums.errors, slower=sums.fallbacks)
    notes = ", ".join(f"{count:,} {what}" for what, count in (+troubles).items())
    text = f"{printable(path)} {format_bytes(sums.nbytes + sums.collective_nbytes)}"
    return f"{text} ({notes})" if notes else text


def _value_rows(process: Process) -> list[tuple[str, ...]]:
    """The largest kinds of value, and one row for all the rest."""
    kinds: dict[str, list[LiveRef]] = defaultdict(list)
    for value in process.values:
        kinds[_NUMBER.sub("*", value.label or "")].append(value)
    groups = sorted(kinds.items(), key=lambda kind: -sum(value.nbytes for value in kind[1]))
    if len(groups) > _MAX_ROWS:
        rest = [value for _, values in groups[_MAX_ROWS - 1 :] for value in values]
        groups[_MAX_ROWS - 1 :] = [("(all others)", rest)]
    rows = [_value_row(pattern, values) for pattern, values in groups]
    if (memory := process.memory) and memory.store_capacity:
        label = f"(in a store, {memory.store_used / memory.store_capacity:.0%} full)"
        nbytes = memory.store_used + memory.store_spilled
        rows.append((label, f"{memory.store_values:,}", format_bytes(nbytes), ""))
    return rows


def _value_row(pattern: str, values: list[LiveRef]) -> tuple[str, ...]:
    labels = {value.label for value in values}
    label = printable((labels.pop() if len(labels) == 1 else pattern) or "(no label)")
    if len(label) > _MAX_LABEL:
        label = f"{label[: _MAX_LABEL - 3]}..."
    youngest, oldest = (_age(pick(value.age for value in values)) for pick in (min, max))
    return (
        label,
        f"{len(values):,}",
        format_bytes(sum(value.nbytes for value in values)),
        oldest if youngest == oldest else f"{youngest} to {oldest}",
    )


def _age(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
