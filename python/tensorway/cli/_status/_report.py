"""What the command finds. `--json` prints these fields."""

from dataclasses import dataclass, field

from tensorway._stats import Counters, LiveRef, Memory


@dataclass
class Process:
    pid: int
    kind: str
    """``actor``, ``driver``, or ``worker`` for one that runs tasks."""
    job_id: str | None
    actor_id: str | None
    actor_name: str | None
    actor_class: str | None
    child_of: int | None
    """If Ray did not start the process, the pid of its ancestor that the fields above describe."""
    error: str | None = None
    """Why the fields below are empty."""
    memory: Memory | None = None
    paths: dict[str, Counters] = field(default_factory=dict)
    values: list[LiveRef] = field(default_factory=list)


@dataclass
class Node:
    name: str
    id: str
    error: str | None = None
    processes: list[Process] = field(default_factory=list)


@dataclass
class Cluster:
    nodes: list[Node]
