"""What a value holds, as its metadata says: the value of one source, or of several merged."""

import copy
import functools
import pickle
from collections import UserDict
from collections.abc import Sequence
from typing import Any

from tensorway._devices import placement
from tensorway._errors import MismatchError
from tensorway._values.dense import Spec, framework
from tensorway._values.places import Place, children, spell
from tensorway._values.shards import Position
from tensorway._values.unpack import Leaves, Make, assemble


class Outline:
    """Tensors are numbered, and tied ones have one number."""

    specs: list[Spec]
    shards: dict[int, Position]

    @property
    def places(self) -> dict[Place, int]:
        raise NotImplementedError

    def _holders(self) -> set[Place]:
        """The places of the containers that lead to a tensor."""
        return {place[:depth] for place in self.places for depth in range(len(place))}

    def stays_on_host(self) -> bool:
        return all(map(placement.stays_on_host, {spec[0] for spec in self.specs}))

    def assemble(self, make: Make) -> Any:
        raise NotImplementedError

    def blank(self, tensor: int) -> Any:
        return framework(self.specs[tensor][0]).blank(self.specs[tensor])

    @functools.cached_property
    def hollow(self) -> Any:
        """The value, with stand-ins for its tensors."""
        return self.assemble(Leaves(self.specs, self.blank, {}).make)


class Single(Outline):
    """A tensor's number is that of its buffer."""

    def __init__(self, meta: bytes) -> None:
        self.specs, self._skeleton, self._places, *rest = pickle.loads(meta)
        self.shards = rest[0] if rest else {}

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
        places: dict[Place, int] = assemble(self._places, Leaves(self.specs, self.blank, {}).make)
        return places

    @property
    def skeleton(self) -> object:
        """Equal for values that differ only in their tensors."""
        return tuple(self._skeleton) if isinstance(self._skeleton, list) else self._skeleton

    def keys_beside_tensors(self) -> frozenset[Place]:
        """The places of all that lies in a dict which leads to a tensor."""
        holders = self._holders()
        found: list[Place] = []
        open_: list[tuple[Place, Any]] = [((), self.hollow)]
        while open_:
            place, holder = open_.pop()
            entries = [((*place, key), child) for key, child in children(holder)]
            found += [at for at, _ in entries]
            open_ += [entry for entry in entries if entry[0] in holders]
        return frozenset(found)

    def assemble(self, make: Make) -> Any:
        return assemble(self._skeleton, make)


class Union(Outline):
    """Whole tensors, from the outline of one source for each layout among those merged."""

    def __init__(self, members: Sequence[Single]) -> None:
        self._members, self.specs, self.shards = members, [], {}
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
                spec = member.specs[buffer]
                shape = member.shards[buffer][1] if buffer in member.shards else spec[2]
                self.specs.append(framework(spec[0]).respec(spec, shape, None))

    @property
    def places(self) -> dict[Place, int]:
        return self._places

    def assemble(self, make: Make) -> Any:
        holders = self._holders()

        def join(place: Place, values: list[Any]) -> Any:
            first = values[0]
            if place in self._places and place not in holders:
                return make(self._places[place])
            if place not in holders:
                return first
            if all(isinstance(value, dict | UserDict) for value in values):
                keyed: dict[Any, list[Any]] = {}
                for value in values:
                    for key, child in value.items():
                        keyed.setdefault(key, []).append(child)
                joined = copy.copy(first)
                joined.update({key: join((*place, key), found) for key, found in keyed.items()})
                return joined
            if all(isinstance(v, list | tuple) and len(v) == len(first) for v in values):
                items = [join((*place, at), [v[at] for v in values]) for at in range(len(first))]
                return getattr(type(first), "_make", type(first))(items)
            kinds = " and ".join(sorted({type(value).__name__ for value in values}))
            raise MismatchError(
                f"cannot merge {spell('value', place)} ({kinds}): tensors must lie in dicts, or in "
                "lists or tuples that are equally long on every rank"
            )

        hollow = [
            member.assemble(Leaves(member.specs, member.blank, {}).make) for member in self._members
        ]
        return join((), hollow)
