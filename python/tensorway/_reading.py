"""A get that needs a plan: one of parts or shards, into ``out``, cast, relayed or on a device."""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorway import _failover, _native, _process, _ray_refs
from tensorway._errors import ConfigError, MismatchError
from tensorway._failover import Failover, UndescribedError
from tensorway._holds import Hold
from tensorway._values.dense import Spec, framework
from tensorway._values.landing import Aimed, Landing, Want
from tensorway._values.landing import listed as listed
from tensorway._values.outline import Fragment, Outline, Single, Union
from tensorway._values.parts import Part, Path
from tensorway._values.places import spell

if TYPE_CHECKING:
    from tensorway._native import _Targets, _Whole, _Window

Source: TypeAlias = _native.Ticket | _native.Merged


def cast_of(dtype: object) -> str | None:
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in ("bfloat16", "float16"):
        raise ConfigError(f"dtype is {name}, but a get can cast only to bfloat16 or float16")
    return name


class _Describing:
    """The plan of a get that wants metadata, and at most a few buffers as they are."""

    relay = False

    def __init__(
        self, count: int, failover: Failover | None = None, wholes: "Sequence[_Whole]" = ()
    ) -> None:
        self.merged: list[_native.Merged] = []
        self.passed_over = list(range(count))
        self.failover, self._wholes = failover, list(wholes)

    def targets(self, metas: list[bytes]) -> "_Targets":
        return self._wholes, [], [], None


def outlines(
    tickets: list[_native.Ticket], timeout: float | None = None, failover: Failover | None = None
) -> list[Single]:
    plan = _Describing(len(tickets), failover)
    return [Single(meta) for meta, _ in _process.node().get(tickets, plan, timeout, False, None)]


def peek(
    tickets: list[_native.Ticket], wanted: list[tuple[int, int, Spec]], timeout: float | None
) -> list[_native.Block]:
    """The bytes of some buffers. Each is named by its value's index and its own, with its spec."""
    node = _process.node()
    blocks = node.allocate([Want(at, None, None, "", spec).nbytes for _, at, spec in wanted])
    pairs = zip(wanted, blocks, strict=True)
    wholes = [(value, at, block.memory, "a replica") for (value, at, _), block in pairs]
    node.get(tickets, _Describing(len(tickets), None, wholes), timeout, False, None)
    return blocks


def _joined(merged: _native.Merged, members: dict[int, Single], missing: bytes | None) -> Outline:
    """`members` are sources by number. They lack the keys of the source `missing`, if any."""
    if missing is None:
        return Union(list(members.values()))
    held = ((member, merged.buffers(source)) for source, member in members.items())
    return Fragment(held, merged.tensors, UndescribedError(missing))


def _part(outline: Outline, path: Path, root: str) -> Part:
    part = Part(outline, path, root)
    if isinstance(outline, Fragment) and part.tensor is None:
        raise outline.lack
    return part


class Value:
    """What the refs to a value and to its parts share, in a pickle too."""

    __slots__ = ("avoided", "holds", "outline", "source")

    def __init__(self, source: Source, holds: tuple[Hold, ...] = ()) -> None:
        self.source, self.holds = source, holds
        self.outline: Outline | None = None
        """Kept, or getting the parts one by one would take quadratic time."""
        self.avoided: set[bytes] = set()
        """The sources of a merged value that have failed a get, or been slow to answer it."""

    def part(self, path: Path) -> Part:
        """Asks the source what the value holds, unless that is known."""
        source = self.source
        if self.outline is not None:
            return Part(self.outline, path, "ref")
        if isinstance(source, _native.Ticket):
            self.outline = outlines([source])[0]
            return Part(self.outline, path, "ref")

        def attempt(failover: Failover, timeout: float | None) -> Part:
            asked, missing = _failover.describers(source, failover)
            singles = outlines(list(asked.values()), timeout, failover)
            outline = _joined(source, dict(zip(asked, singles, strict=True)), missing)
            if missing is None:
                self.outline = outline
            return _part(outline, path, "ref")

        return _failover.run(attempt, [self.avoided], None)

    @property
    def tickets(self) -> list[_native.Ticket]:
        return [self.source] if isinstance(self.source, _native.Ticket) else self.source.tickets()

    def export(self, pickler: FrameType | None) -> _ray_refs.Counted | None:
        """The state of a pickle that `pickler` is making."""
        return _ray_refs.export(self.holds, self.tickets, pickler) if self.holds else None

    def __reduce__(self) -> tuple[object, ...]:
        fields = self.source.to_bytes(), isinstance(self.source, _native.Merged)
        return _value_from_bytes, fields, self.export(sys._getframe().f_back)

    def __setstate__(self, counted: _ray_refs.Counted) -> None:
        self.holds = _ray_refs.borrow(counted, self.tickets)


def _value_from_bytes(data: bytes, merged: bool) -> Value:
    return Value((_native.Merged if merged else _native.Ticket).from_bytes(data))


def read(
    refs: Sequence[tuple[Value, Path]],
    outs: list[tuple[str, object]],
    cast: str | None,
    relay: bool,
    timeout: float | None,
    cancel: _native.Cancel | None,
) -> list[Any]:
    """Gets each of `refs`. `outs` has a name and an entry for each."""

    def attempt(failover: Failover | None, limit: float | None) -> list[Any]:
        reading = Reading(refs, outs, cast, relay, failover)
        return reading.finish(_process.node().get(reading.tickets, reading, limit, False, cancel))

    merged = {value for value, _ in refs if isinstance(value.source, _native.Merged)}
    if not merged:
        return attempt(None, timeout)
    return _failover.run(attempt, [value.avoided for value in merged], timeout)


def out_names(refs: Sequence[tuple[Value, Path]]) -> list[str]:
    """What errors call the entries of a list ``out``: by the key of each part, or by its label."""
    several = len({value for value, _ in refs}) > 1
    names = []
    for at, (value, path) in enumerate(refs):
        if path:
            names.append(spell(f"out for refs[{at}]" if several else "out for ref", path))
        elif isinstance(value.source, _native.Ticket) and (label := value.source.label):
            names.append(f"out for {label!r}" if not several else f"out for {label!r} (refs[{at}])")
        else:
            names.append(f"out[{at}]")
    return names


class Reading:
    """The plan that the core asks for. `outs` has a name and an entry for each ref."""

    def __init__(
        self,
        refs: Sequence[tuple[Value, Path]],
        outs: list[tuple[str, object]],
        cast: str | None,
        relay: bool,
        failover: Failover | None = None,
    ) -> None:
        self._refs = [(value.source, path) for value, path in refs]
        self._shared = [value for value, _ in refs]
        self._outs, self._cast, self.relay = outs, cast, relay
        self.tickets: list[_native.Ticket] = []
        self.merged: list[_native.Merged] = []
        self.passed_over: list[int] = []
        # However many parts of a value are wanted, it is opened once and counts one reader.
        self._opened: dict[_native.Ticket, int] = {}
        self.failover = failover
        self._describers: list[tuple[dict[int, _native.Ticket], bytes | None]] = []
        self._values = [self._open(source, path) for source, path in self._refs]
        self._landings: list[Landing] = []

    def _open(self, source: Source, path: Path) -> int:
        """The index of the value among the tickets, or among the merged ones."""
        if isinstance(source, _native.Merged):
            if source not in self.merged:
                self.merged.append(source)
                asked, missing = _failover.describers(source, self.failover or Failover(set()))
                self._describers.append((asked, missing))
                for ticket in asked.values():
                    self._share(ticket)
            return self.merged.index(source)
        if path:
            return self._share(source)
        self.tickets.append(source)
        return len(self.tickets) - 1

    def _share(self, ticket: _native.Ticket) -> int:
        if ticket not in self._opened:
            self._opened[ticket] = len(self.tickets)
            self.passed_over.append(len(self.tickets))
            self.tickets.append(ticket)
        return self._opened[ticket]

    def _outlines(self, metas: list[bytes]) -> Iterator[Outline]:
        """One for each ref."""
        made: dict[Source, Outline] = {}
        for (source, path), shared, value in zip(
            self._refs, self._shared, self._values, strict=True
        ):
            merged = isinstance(source, _native.Merged)
            if (outline := shared.outline or made.get(source)) is None:
                if isinstance(source, _native.Merged):
                    asked, missing = self._describers[value]
                    members = {at: Single(metas[self._opened[t]]) for at, t in asked.items()}
                    outline = _joined(source, members, missing)
                else:
                    outline = Single(metas[value])
            if path or merged:
                made[source] = outline
                if not isinstance(outline, Fragment):
                    shared.outline = outline
            yield outline

    def targets(self, metas: list[bytes]) -> "_Targets":
        problems: list[str] = []
        described = list(self._outlines(metas))
        aimed: dict[Source, Aimed] = {}
        for (source, path), outline, (name, out) in zip(
            self._refs, described, self._outs, strict=True
        ):
            merged = isinstance(source, _native.Merged)
            part = _part(outline, path, "ref")
            landing = Landing(part, self._cast, merged, problems)
            if out is not None:
                landing.match(name, out, aimed.setdefault(source, {}) if path or merged else {})
            pooled = not (merged or path or self.relay) and outline.stays_on_host()
            landing.add_rest(name, pooled)
            self._landings.append(landing)
        if problems:
            raise MismatchError(f"{listed(problems)}; the output is untouched")
        allocate([want for each in self._landings for want in each.wants if want.into is None])

        wholes: list[_Whole] = []
        windows: list[_Window] = []
        for outline, value, landing in zip(described, self._values, self._landings, strict=True):
            single = outline if isinstance(outline, Single) else None
            for want in landing.wants:
                if want.crop is None:
                    wholes.append((value, want.tensor, want.memory, want.name))
                else:
                    windows.append(_window(value, single, want))
        copies = [(to.memory, to.name) for each in self._landings for to, _ in each.copies]
        return wholes, windows, copies, self._landings

    def finish(self, received: list[tuple[bytes, list[_native.Block]]]) -> list[Any]:
        entries = zip(self._refs, self._values, self._landings, strict=True)
        return [
            landing.finish(
                None if path or isinstance(source, _native.Merged) else received[value][1]
            )
            for (source, path), value, landing in entries
        ]


def allocate(wants: list[Want]) -> None:
    """Aims each at a new tensor."""
    for want in wants:
        if (tensor := framework(want.spec[0]).on_device(want.spec)) is not None:
            want.aim(tensor)
    if wants := [want for want in wants if want.into is None]:
        blocks = _process.node().allocate([want.nbytes for want in wants])
        for want, block in zip(wants, blocks, strict=True):
            want.aim(framework(want.spec[0]).build(want.spec, block))


def _window(value: int, single: Single | None, want: Want) -> "_Window":
    assert want.crop is not None and len(want.memory) == 3
    address, size, dims = want.memory
    kept = dict(zip(want.crop.kept, dims, strict=True))
    memory = address, size, [kept.get(dim, (1, 0)) for dim in range(len(want.crop.axes))]
    steps = [(axis.start, axis.step if len(axis) > 1 else 1) for axis in want.crop.axes]
    if single is None:
        return (value, want.tensor), steps, memory, want.cast, want.name
    spec = single.specs[want.tensor]
    source = value, want.tensor, spec[2], framework(spec[0]).in_elements(spec)[1]
    return source, steps, memory, want.cast, want.name
