"""The three tasks that each actor runs for one call.

    stage    takes the actor's input, once that is ready, and an idle group if it has one;
    launch   needs every rank's stage, and starts the collective on a thread of its own;
    finish   needs every rank's launch, waits for that thread, and returns the result.

Only `finish` blocks, and by then no rank needs its actor to run anything more. So the order in
which actors pick tasks cannot deadlock. Ray's dependencies also do the waiting for slow inputs,
and carry a failed input or a dead actor to every rank.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import ray
import torch

from tensorway._devices import placement
from tensorway._errors import DeadlineError, PeerLostError
from tensorway._native import Cancel
from tensorway._ref import Ref
from tensorway._runtime import process
from tensorway._transfer import put
from tensorway._values.dense import Spec
from tensorway.ray._driver_ops import ops
from tensorway.ray._driver_ops.flat_value import FlatValue, Input
from tensorway.ray._driver_ops.group import ActorGroup
from tensorway.ray._rdt.source import ReadOnly, Unshared

# Each holds rings and sockets, and another forms in milliseconds.
_MAX_IDLE_GROUPS = 8
_LIVENESS_INTERVAL = 0.25


@dataclass(frozen=True)
class Staged:
    group: str | None
    """The key of the idle group that the rank has set aside."""
    liveness: Ref
    """An empty value that is released when the rank ends the call, or its process exits."""


class _IdleGroups:
    """A call has its group to itself, so calls that overlap in time need no order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: dict[tuple[str, ...], ActorGroup] = {}

    def take(self, members: tuple[str, ...]) -> ActorGroup | None:
        with self._lock:
            return self._groups.pop(members, None)

    def give(self, group: ActorGroup) -> None:
        with self._lock:
            spare = self._groups.pop(group.members, None)
            if spare is not None and spare.key < group.key:
                group, spare = spare, group  # So that every rank keeps the same one.
            self._groups[group.members] = group
            if len(self._groups) > _MAX_IDLE_GROUPS:
                spare = self._groups.pop(next(iter(self._groups)))
        if spare is not None:
            spare.close()


class _Job:
    """One rank's part in one call."""

    def __init__(
        self, key: str, call: ops.Call, members: tuple[str, ...], rank: int, value: Any
    ) -> None:
        self._key, self._call, self._members, self._rank = key, call, members, rank
        self._given = Input(value) if call.reads(rank) else None
        self._context = placement.context()
        """The actor's current device and streams, which the job's own thread would not have."""
        self._liveness = put(None, label=f"a rank of {call.kind}")
        self._group = _idle.take(members)
        self.staged = Staged(self._group.key if self._group else None, self._liveness)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._cancel = Cancel()
        self._everyone: tuple[Staged, ...] = ()
        self._has_formed = self._is_dropped = False
        self._outcome: FlatValue | BaseException | None = None

    def launch(self, everyone: tuple[Staged, ...], keep: bool) -> None:
        if self._group and any(other.group != self._group.key for other in everyone):
            self._group.close()
            self._group = None
        work = functools.partial(self._context.run, self._run, keep)
        thread = threading.Thread(None, work, "tensorway-collective", daemon=True)
        self._everyone = everyone
        thread.start()

    def _run(self, keep: bool) -> None:
        group = self._group
        try:
            forming = process.node().timeout
            group = group or ActorGroup(self._key, self._members, self._rank, forming, self._cancel)
            with self._lock:
                self._group, self._has_formed, given = group, True, self._given
                if self._is_dropped:
                    raise PeerLostError("the call has failed on another rank")
            self._outcome = ops.run(group, self._call, given, keep)
            with self._lock:
                self._group = None
                if self._is_dropped:
                    raise PeerLostError("the call has failed on another rank")
            _idle.give(group)
        except BaseException as error:
            self._outcome = error
            if group is not None:
                group.close()
        finally:
            self._ended.set()

    def result(self) -> Any:
        while not self._ended.wait(_LIVENESS_INTERVAL):
            self._check_liveness()
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            try:
                raise outcome
            finally:
                del outcome  # Otherwise its traceback would hold the tensors until a collection.
        given = self._given
        if outcome is None and given is not None and self._call.kind != "broadcast":
            if not _has_arrays(given.specs):
                return given.value
            outcome = given.copy()
        if outcome is None:
            return None
        return _AsTensors(outcome) if _has_arrays(outcome.specs) else outcome.value()

    def _check_liveness(self) -> None:
        """A group notices a death only once it has formed."""
        for rank, other in enumerate(self._everyone):
            if self._has_formed:
                return
            try:
                other.liveness.wait(_LIVENESS_INTERVAL / len(self._everyone))
            except DeadlineError:
                continue
            if not self._has_formed:
                lost = PeerLostError(
                    f"{self._call.kind}: rank {rank}, {self._members[rank]}, died or gave up "
                    "while the group was forming"
                )
                lost.ranks = (rank,)
                raise lost

    def drop(self) -> None:
        self._cancel.set()
        with self._lock:
            self._is_dropped, self._given, group = True, None, self._group
            if group is not None and self._everyone:
                group.abort("the call has failed on another rank")
        if group is not None and not self._everyone:
            _idle.give(group)
        self._liveness.release()


def _has_arrays(specs: list[Spec]) -> bool:
    return any(spec[0] == "numpy" for spec in specs)


class _AsTensors:
    """Unpickles as the value in a `FlatValue`. Ray keeps only torch tensors on the actor, and would
    send numpy arrays to the object store, or to the driver if they are small."""

    def __init__(self, flat: FlatValue) -> None:
        self._flat = flat

    def __reduce__(self) -> tuple[Any, ...]:
        flat = self._flat
        entries = zip(flat.specs, flat.raw(), flat.tensors(), strict=True)
        tensors = [torch.from_numpy(raw) if spec[0] == "numpy" else t for spec, raw, t in entries]
        return _from_tensors, (flat.specs, flat.skeleton, tensors)


def _from_tensors(specs: list[Spec], skeleton: Any, tensors: list[torch.Tensor]) -> Any:
    blocks = [
        tensor if spec[0] != "numpy" else tensor.cpu().numpy() if tensor.numel() else bytearray()
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    return FlatValue(specs, skeleton, blocks).value()


_idle = _IdleGroups()
_jobs: dict[str, _Job] = {}


def stage(
    actor: object,
    key: str,
    call: ops.Call,
    members: tuple[str, ...],
    rank: int,
    value: Any,
    access: type[ReadOnly],
) -> Staged:
    job = _jobs[key] = _Job(key, call, members, rank, value)
    return job.staged


def launch(actor: object, key: str, keep: bool, *everyone: Staged) -> None:
    _job(actor, key).launch(everyone, keep)


def finish(actor: object, key: str, *launches: None) -> Any:
    try:
        return Unshared(_job(actor, key).result())
    finally:
        discard(actor, key)


def discard(actor: object, key: str) -> None:
    if job := _jobs.pop(key, None):
        job.drop()


def _job(actor: object, key: str) -> _Job:
    if key not in _jobs:
        name = ray.get_runtime_context().current_actor
        raise PeerLostError(f"{name} was restarted during a collective")
    return _jobs[key]
