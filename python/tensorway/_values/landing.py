"""Matches the tensors of ``out=`` with those of a value, before any byte moves."""

import pickle
from typing import TYPE_CHECKING, Any

from tensorway._errors import MismatchError
from tensorway._values.dense import Framework, Memory, framework
from tensorway._values.places import Place, find_tensors, spell
from tensorway._values.unpack import unpack

if TYPE_CHECKING:
    from tensorway._native import Block

_MAX_LISTED = 20


class Landing:
    """One get into the caller's memory. `outs` has an entry for each value, by its name."""

    def __init__(self, outs: dict[str, object]) -> None:
        self._outs = outs
        self._landed: list[dict[int, Any]] = [{} for _ in outs]
        self._targets: list[tuple[int, int, Memory, str]] = []
        # For tensors that are tied in the value but not in `out`.
        self._copies: list[tuple[Framework, Any, Any]] = []
        self._whole: dict[int, Any] = {}
        self._problems: list[str] = []

    def plan(self, metas: list[bytes]) -> tuple[list[tuple[int, int, Memory, str]], object]:
        for value, (meta, (root, out)) in enumerate(zip(metas, self._outs.items(), strict=True)):
            if out is not None:
                self._match(value, meta, root, out)
        if self._problems:
            more = len(self._problems) - _MAX_LISTED
            listed = self._problems[:_MAX_LISTED] + [f"and {more} more"] * (more > 0)
            raise MismatchError(f"{'; '.join(listed)}; the output is untouched")
        return self._targets, self._landed

    def _match(self, value: int, meta: bytes, root: str, out: object) -> None:
        specs, skeleton, pickled = pickle.loads(meta)
        places: dict[Place, int] = {(): 0} if pickled is None else pickle.loads(pickled)
        if isinstance(skeleton, list):
            places = {(index,): buffer for index, buffer in enumerate(skeleton)}
        tensors, landed, first_memory = find_tensors(out), self._landed[value], {}
        for place in tensors:
            if place not in places:
                self._problems.append(f"{spell(root, place)} has no dense tensor in the value")
        if () in tensors:
            self._whole[value] = out
        for place, buffer in places.items():
            name, spec = spell(root, place), specs[buffer]
            if place not in tensors:
                self._problems.append(f"{name} is missing, or is not a tensor")
                continue
            try:
                memory = framework(spec[0]).target(tensors[place], spec)
            except ValueError as error:
                self._problems.append(f"{name} {error}")
                continue
            if buffer not in landed:
                landed[buffer], first_memory[buffer] = tensors[place], memory
                self._targets.append((value, buffer, memory, name))
            elif memory != first_memory[buffer]:
                self._copies.append((framework(spec[0]), tensors[place], landed[buffer]))

    def finish(self, received: "list[tuple[bytes, list[Block]]]") -> list[Any]:
        for owner, to, source in self._copies:
            owner.copy(to, source)
        return [
            self._whole[value] if value in self._whole else unpack(*parts, self._landed[value])
            for value, parts in enumerate(received)
        ]
