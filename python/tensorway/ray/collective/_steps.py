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

from tensorway import _process
from tensorway._devices import placement
from tensorway._errors import DeadlineError, PeerLostError
from tensorway._native import Cancel
from tensorway._ref import Ref
from tensorway._transfer import put
from tensorway._values.dense import Spec
from tensorway.ray._rdt.source import ReadOnly, Unshared
from tensorway.ray._steering import kinds
from tensorway.ray._steering.parcel import Input, Parcel
from tensorway.ray._steering.team import Team

# Each holds rings and sockets, and another forms in milliseconds.
_MOST_IDLE_TEAMS = 8
_PULSE_SECONDS = 0.25


@dataclass(frozen=True)
class Staged:
    team: str | None
    """The key of the idle group that the rank has set aside."""
    pulse: Ref
    """Lives until the rank is through with the call, or its process exits."""


class _IdleTeams:
    """A call has its group to itself, so calls that overlap in time need no order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._teams: dict[tuple[str, ...], Team] = {}

    def take(self, members: tuple[str, ...]) -> Team | None:
        with self._lock:
            return self._teams.pop(members, None)

    def give(self, team: Team) -> None:
        with self._lock:
            spare = self._teams.pop(team.members, None)
            if spare is not None and spare.key < team.key:
                team, spare = spare, team  # So that every rank keeps the same one.
            self._teams[team.members] = team
            if len(self._teams) > _MOST_IDLE_TEAMS:
                spare = self._teams.pop(next(iter(self._teams)))
        if spare is not None:
            spare.close()


class _Job:
    """One rank's part in one call."""

    def __init__(
        self, key: str, call: kinds.Call, members: tuple[str, ...], rank: int, value: Any
    ) -> None:
        self._key, self._call, self._members, self._rank = key, call, members, rank
        self._given = Input(value) if call.reads(rank) else None
        self._context = placement.context()
        """The actor's current device and streams, which the job's own thread would not have."""
        self._pulse = put(None, label=f"a rank of {call.kind}")
        self._team = _idle.take(members)
        self.staged = Staged(self._team.key if self._team else None, self._pulse)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._cancel = Cancel()
        self._everyone: tuple[Staged, ...] = ()
        self._has_formed = self._is_dropped = False
        self._outcome: Parcel | BaseException | None = None

    def launch(self, everyone: tuple[Staged, ...], keep: bool) -> None:
        if self._team and any(other.team != self._team.key for other in everyone):
            self._team.close()
            self._team = None
        work = functools.partial(self._context.run, self._run, keep)
        thread = threading.Thread(None, work, "tensorway-collective", daemon=True)
        self._everyone = everyone
        thread.start()

    def _run(self, keep: bool) -> None:
        team = self._team
        try:
            forming = _process.node().timeout
            team = team or Team(self._key, self._members, self._rank, forming, self._cancel)
            with self._lock:
                self._team, self._has_formed, given = team, True, self._given
                if self._is_dropped:
                    raise PeerLostError("the call has failed on another rank")
            self._outcome = kinds.run(team, self._call, given, keep)
            with self._lock:
                self._team = None
                if self._is_dropped:
                    raise PeerLostError("the call has failed on another rank")
            _idle.give(team)
        except BaseException as error:
            self._outcome = error
            if team is not None:
                team.close()
        finally:
            self._ended.set()

    def result(self) -> Any:
        while not self._ended.wait(_PULSE_SECONDS):
            self._check_pulses()
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            try:
                raise outcome
            finally:
                del outcome  # Or its traceback would hold the tensors until a collection.
        given = self._given
        if outcome is None and given is not None and self._call.kind != "broadcast":
            if not _has_arrays(given.specs):
                return given.value
            outcome = given.copy()
        if outcome is None:
            return None
        return _AsTensors(outcome) if _has_arrays(outcome.specs) else outcome.value()

    def _check_pulses(self) -> None:
        """A group notices a death only once it has formed."""
        for rank, other in enumerate(self._everyone):
            if self._has_formed:
                return
            try:
                other.pulse.wait(_PULSE_SECONDS / len(self._everyone))
            except DeadlineError:
                continue
            if not self._has_formed:
                raise PeerLostError(
                    f"{self._call.kind}: rank {rank}, {self._members[rank]}, died or gave up "
                    "while the group was forming"
                )

    def drop(self) -> None:
        self._cancel.set()
        with self._lock:
            self._is_dropped, self._given, team = True, None, self._team
            if team is not None and self._everyone:
                team.abort("the call has failed on another rank")
        if team is not None and not self._everyone:
            _idle.give(team)
        self._pulse.release()


def _has_arrays(specs: list[Spec]) -> bool:
    return any(spec[0] == "numpy" for spec in specs)


class _AsTensors:
    """Unpickles as a parcel's value. Ray keeps only torch tensors on the actor, and would send
    numpy arrays to the object store, or to the driver if they are small."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = self._parcel
        forms = zip(parcel.specs, parcel.raw(), parcel.tensors(), strict=True)
        tensors = [torch.from_numpy(raw) if spec[0] == "numpy" else t for spec, raw, t in forms]
        return _from_tensors, (parcel.specs, parcel.skeleton, tensors)


def _from_tensors(specs: list[Spec], skeleton: Any, tensors: list[torch.Tensor]) -> Any:
    blocks = [
        tensor if spec[0] != "numpy" else tensor.cpu().numpy() if tensor.numel() else bytearray()
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    return Parcel(specs, skeleton, blocks).value()


_idle = _IdleTeams()
_jobs: dict[str, _Job] = {}


def stage(
    actor: object,
    key: str,
    call: kinds.Call,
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
