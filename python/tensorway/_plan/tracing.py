"""Finds the tensors that each object of a value is made of, by watching the value be unpickled."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorway._values import dense
from tensorway._values.assemble import Make

PLAIN = frozenset({dict, OrderedDict, list, tuple})
"""Containers that are unpickled to hold exactly what was pickled."""

# How many entries at the top of the stack go into the object that each operation makes or changes.
# With ``None``, it is all since the last mark.
_INPUTS = {
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 1,
    pickle.NEWOBJ_EX: 2,
    pickle.BUILD: 1,
    pickle.APPEND: 1,
    pickle.SETITEM: 2,
    pickle.APPENDS: None,
    pickle.SETITEMS: None,
    pickle.ADDITEMS: None,
}


def _recording(code: bytes, count: int | None) -> Callable[["Trace"], None]:
    load: Callable[[Any], None] = pickle._Unpickler.dispatch[code[0]]

    def operation(self: "Trace") -> None:
        inputs = self.stack[-count:] if count else self.stack.copy()
        load(self)
        made = self.stack[-1]
        if made is None and code == pickle.REDUCE and inputs[1]:
            # A state setter returns nothing, and changes its first argument.
            made = inputs[1][0]
        self.inputs.setdefault(id(made), [made]).extend(inputs)

    return operation


class Trace(pickle._Unpickler):
    """A value, and what went into each of its objects. Only Python's own unpickler can say."""

    dispatch = pickle._Unpickler.dispatch | {
        code[0]: _recording(code, count) for code, count in _INPUTS.items()
    }  # type: ignore[assignment]
    stack: list[Any]

    def __init__(self, skeleton: bytes, make: Make) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.inputs: dict[int, list[Any]] = {}
        """Each list starts with the object itself, so that its id is not used again."""
        self._make = make
        self._buffers: dict[int, int] = {}
        self._reached: dict[int, dict[int, Any]] = {}
        self.value = self.load()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._leaf if found is dense.leaf else found

    def _leaf(self, buffer: int, *options: Any) -> Any:
        tensor = self._make(buffer, *options)
        self._buffers[id(tensor)] = buffer
        return tensor

    def buffers(self, place: Sequence[Any], child: Callable[[Any, Any], Any]) -> list[int]:
        """The buffers that it takes to make what lies at `place`."""
        # Whatever was not pickled in its place has been computed by the nearest object above it,
        # perhaps from any of that one's tensors.
        value = maker = self.value
        for key in place:
            maker = maker if type(value) in PLAIN else value
            inner = child(value, key)
            if id(inner) not in self._reach(value):
                return self._buffers_of(maker)
            value = inner
        if type(value) in PLAIN:
            reached = self._reach(value)
            held = value.values() if isinstance(value, dict) else value
            if not all(id(each) in reached for each in held):
                return self._buffers_of(maker)
        return self._buffers_of(value)

    def _buffers_of(self, value: object) -> list[int]:
        return [self._buffers[each] for each in self._reach(value) if each in self._buffers]

    def _reach(self, start: object) -> dict[int, Any]:
        if id(start) not in self._reached:
            reached, waiting = dict[int, Any](), [start]
            while waiting:
                if id(value := waiting.pop()) not in reached:
                    reached[id(value)] = value
                    waiting += self._made_of(value)
            self._reached[id(start)] = reached
        return self._reached[id(start)]

    def _made_of(self, value: Any) -> Iterable[Any]:
        if type(value) in (tuple, frozenset):
            return list(value)
        return self.inputs.get(id(value), ())
