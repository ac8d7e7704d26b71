"""What a value holds, as its metadata says: the value of one source, or of several merged."""

import copy
import functools
import pickle
from collections import UserDict
from collections.abc import Iterable, Sequence
from typing import Any

from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._plan.tracing import Trace
from tensorway._values import casts
from tensorway._values.assemble import Leaves, Make, assemble
from tensorway._values.dense import Spec, framework
from tensorway._values.expansion import Expansion
from tensorway._values.places import Place, children, format_path
from tensorway._values.shards import Position


class Structure:
    """Tensors are numbered, and tied ones have one number."""

    specs: list[Spec]
    """Of what travels, which for an expanded tensor is its base."""
    shards: dict[int, Position]
    expansions: dict[int, Expansion]

    @property
    def places(self) -> dict[Place, int]:
        raise NotImplementedError

    @functools.cached_property
    def holders(self) -> set[Place]:
        """The places of the containers that lead to a tensor."""
        return {place[:depth] for place in self.places for depth in range(len(place))}

    @functools.cached_property
    def scales(self) -> set[int]:
        return casts.scales(self.specs, self.places)

    def stays_on_host(self) -> bool:
        return all(map(placement.stays_on_host, {spec[0] for spec in self.specs}))

    def assemble(self, make: Make) -> Any:
        raise NotImplementedError

    def trace(self) -> Trace | None:
        """``None`` if the value has tensors only at its `places`."""
        return None

    def shape(self, tensor: int) -> tuple[int, ...]:
        """That of the whole tensor, of which a shard or a base is less."""
        if tensor in self.shards:
            return self.shards[tensor][1]
        return self.expansions[tensor].shape if tensor in self.expansions else self.specs[tensor][2]

    def placeholder(self, tensor: int) -> Any:
        spec = self.specs[tensor]
        return framework(spec[0]).placeholder((spec[0], spec[1], self.shape(tensor), spec[3]))

    def placeholders(self) -> Make:
        return Leaves(self.specs, self.placeholder, {}).make

    @functools.cached_property
    def template(self) -> Any:
        """The value, with placeholders for its tensors."""
        return self.assemble(self.placeholders())


class SourceStructure(Structure):
    """A tensor's number is that of its buffer."""

    replicas: dict[int, int]

    def __init__(self, meta: bytes) -> None:
        self.specs, self._skeleton, self._places, *rest = pickle.loads(meta)
        optional: list[dict[int, Any]] = [*rest, {}, {}, {}]
        self.shards, expansions, self.replicas = optional[:3]
        self.expansions = {buffer: Expansion(*how) for buffer, how in expansions.items()}
        self._trace: Trace | None = None

    @property
    def layout(self) -> object:
        """Equal for values that have the same buffers in the same places."""
        return self.skeleton if isinstance(self._skeleton, list) else self._places

    @functools.cached_property
    def places(self) -> dict[Place, int]:
        if isinstance(self._skeleton, list):
            return {(index,): buffer for index, buffer in enumerate(self._skeleton)}
        if self._places is None:
            return {(): 0}
        # A key may be a tensor, as in an optimizer's state.
        places: dict[Place, int] = assemble(self._places, self.placeholders())
        return places

    @property
    def skeleton(self) -> object:
        """Equal for values that differ only in their tensors."""
        return tuple(self._skeleton) if isinstance(self._skeleton, list) else self._skeleton

    def entries(self) -> dict[Place, Any]:
        """All that is no tensor, within dicts and within whatever leads to a tensor."""
        found: dict[Place, Any] = {}
        waiting: list[tuple[Place, Any, tuple[int, ...]]] = [((), self.template, ())]
        while waiting:
            place, value, above = waiting.pop()
            if place in self.places or id(value) in above:
                continue
            if place in self.holders or (isinstance(value, dict | UserDict) and value):
                above = (*above, id(value))
                waiting += [((*place, key), child, above) for key, child in children(value)][::-1]
            else:
                found[place] = value
        return found

    def assemble(self, make: Make) -> Any:
        return assemble(self._skeleton, make)

    def trace(self) -> Trace | None:
        if self._trace is None and isinstance(self._skeleton, bytes):
            self._trace = Trace(self._skeleton, self.placeholders())
        return self._trace


def _whole(member: SourceStructure, buffer: int) -> Spec:
    spec = member.specs[buffer]
    shape = member.shards[buffer][1] if buffer in member.shards else spec[2]
    return framework(spec[0]).respec(spec, shape, None)


class PartialStructure(Structure):
    """The tensors of a merged value that some of its sources have, when others cannot be asked."""

    def __init__(
        self,
        members: Iterable[tuple[SourceStructure, list[tuple[int, int]]]],
        count: int,
        missing_error: Exception,
    ) -> None:
        """Each member comes with its tensors and their buffers. All else raises `missing_error`."""
        self.specs, self.shards, self.expansions = [("numpy", "u1", (0,), (1,))] * count, {}, {}
        self._places: dict[Place, int] = {}
        self.missing_error = missing_error
        for member, held in members:
            tensors: dict[int, list[int]] = {}
            for tensor, buffer in held:
                tensors.setdefault(buffer, []).append(tensor)
            for place, buffer in member.places.items():
                # Two tensors that only this source has tied cannot be told apart.
                if len(tensors.get(buffer, ())) == 1:
                    self._places[place] = tensor = tensors[buffer][0]
                    self.specs[tensor] = _whole(member, buffer)
                    if buffer in member.expansions:
                        self.expansions[tensor] = member.expansions[buffer]

    @property
    def places(self) -> dict[Place, int]:
        return self._places

    def assemble(self, make: Make) -> Any:
        raise self.missing_error


class MergedStructure(Structure):
    """Whole tensors, from the structure of one source for each layout among those merged."""

    def __init__(self, members: Sequence[SourceStructure]) -> None:
        self._members, self.specs, self.shards, self.expansions = members, [], {}, {}
        holders: dict[Place, list[tuple[int, int]]] = {}
        for index, member in enumerate(members):
            for place, buffer in member.places.items():
                holders.setdefault(place, []).append((index, buffer))
        numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._places: dict[Place, int] = {}
        for place, held in holders.items():
            # A rank that has no element of two tensors cannot tell whether they are tied.
            solid = [(index, at) for index, at in held if 0 not in members[index].specs[at][2]]
            self._places[place] = numbers.setdefault(tuple(solid or held), len(numbers))
            if len(numbers) > len(self.specs):
                member, buffer = members[held[0][0]], held[0][1]
                ways = {members[index].expansions.get(at) for index, at in held}
                if len(ways) > 1:
                    raise MismatchError(
                        f"cannot merge {format_path('value', place)}: it is not expanded in the "
                        "same way on every rank; make it contiguous"
                    )
                if how := ways.pop():
                    self.expansions[len(self.specs)] = how
                self.specs.append(_whole(member, buffer))

    @property
    def places(self) -> dict[Place, int]:
        return self._places

    def assemble(self, make: Make) -> Any:
        holders = self.holders

        def join(place: Place, values: list[Any], above: tuple[int, ...] = ()) -> Any:
            if place in self._places and place not in holders:
                return make(self._places[place])
            values = [value for value in values if value is not None] or [None]
            first = values[0]
            are_dicts = all(isinstance(value, dict | UserDict) for value in values)
            if place not in holders and (len(values) == 1 or id(first) in above or not are_dicts):
                return first
            above = (*above, id(first))
            if are_dicts:
                keyed: dict[Any, list[Any]] = {}
                for value in values:
                    for key, child in value.items():
                        keyed.setdefault(key, []).append(child)
                joined = copy.copy(first)
                joined.update({key: join((*place, key), at, above) for key, at in keyed.items()})
                return joined
            if all(isinstance(v, list | tuple) and len(v) == len(first) for v in values):
                columns = enumerate(zip(*values, strict=True))
                items = [join((*place, at), list(column), above) for at, column in columns]
                return getattr(type(first), "_make", type(first))(items)
            kinds = " and ".join(sorted({type(value).__name__ for value in values}))
            raise MismatchError(
                f"cannot merge {format_path('value', place)} ({kinds}): tensors must lie in "
                "dicts, or in lists or tuples that are equally long on every rank"
            )

        return join((), [member.assemble(member.placeholders()) for member in self._members])
