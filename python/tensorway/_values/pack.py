"""Turns a value into metadata and the memory of its tensors."""

import functools
import gc
import pickle
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from tensorway._compat import tensordict
from tensorway._errors import Error, UnsendableError
from tensorway._values import arrays, shards
from tensorway._values.dense import Memory, Spec, leaf
from tensorway._values.expansion import Expansion
from tensorway._values.places import Place, children, find_tensors, format_path, limit_error

_T = TypeVar("_T")

_MAX_META = 1 << 30
"""As in the wire format."""
_MANY = 50_000
"""With more tensors, the collector's passes over our growing tables take quadratic time."""


class Buffers:
    """The distinct dense tensors of one value."""

    def __init__(self, lend: bool, snapshot: bool = False, compacts: bool = False) -> None:
        self.lend, self.snapshot = lend, snapshot
        self.compacts = compacts
        """Whether an expanded tensor is added as its base."""
        self.specs: list[Spec] = []
        self.memory: list[Memory] = []
        self.keep: list[object] = []
        """What must live for as long as the memory is read."""
        self.by_id: dict[int, tuple[int, object]] = {}
        """Each tensor's buffer, and the tensor, so that its id is not used again."""
        self.shards: dict[int, shards.Position] = {}
        self.expansions: dict[int, Expansion] = {}
        self.replicas: dict[int, int] = {}
        self._role: Hashable = None
        self._by_view: dict[Hashable, int] = {}

    def find(self, tensor: object, view: Hashable) -> int | None:
        """The buffer of an identical view, if there has been one."""
        index = self._by_view.get((view, self._role))
        if index is not None:
            self.by_id[id(tensor)] = index, tensor
        return index

    def add(self, tensor: object, view: Hashable, spec: Spec, memory: Memory, keep: object) -> int:
        index = self._by_view[view, self._role] = len(self.specs)
        self.by_id[id(tensor)] = index, tensor
        self.specs.append(spec)
        self.memory.append(memory)
        self.keep.append(keep)
        return index

    def add_as(
        self, role: Hashable, original: object, plain: _T, add: Callable[[_T, "Buffers"], int]
    ) -> int:
        """Adds the shard or base `plain` for `original`. It is tied only to those in its `role`."""
        compacts, self.compacts, self._role = self.compacts, False, role
        try:
            index = add(plain, self)
        finally:
            self.compacts, self._role = compacts, None
        self.by_id[id(original)] = index, original
        return index

    def add_base(
        self, original: object, base: _T, how: Expansion, add: Callable[[_T, "Buffers"], int]
    ) -> int:
        index = self.add_as(("base", how), original, base, add)
        self.expansions[index] = how
        return index

    def stand_in(self, original: object, plain: _T, add: Callable[[_T, "Buffers"], int]) -> _T:
        """Notes that `plain` is to be pickled for the bytes of `original`, and returns it."""
        self.by_id[id(original)] = add(plain, self), original
        return plain


@functools.cache
def _reducer_for(kind: Any) -> Callable[[Any, Buffers], Any] | None:
    if issubclass(kind, np.ndarray):
        return arrays.reduce
    if shards.is_shard_type(kind):
        return shards.reduce
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "tensordict" in libraries:
        tensordict.require()
    if "torch" in libraries:
        from tensorway._values import layouts

        return layouts.reduce if issubclass(kind, layouts.TYPES) else None
    return None


@functools.cache
def _pickler_over(base: Any) -> Any:
    usual = getattr(base, "reducer_override", lambda self, value: NotImplemented)

    class Pickler(base):  # type: ignore[misc]
        buffers: Buffers

        def reducer_override(self, value: object) -> Any:
            kind: Any = type(value)
            reduce = _reducer_for(kind)
            return usual(self, value) if reduce is None else reduce(value, self.buffers)

    return Pickler


class _Pickle(list[Any]):
    """The pieces of a pickle. A large one is not copied until all are known to fit."""

    nbytes = 0

    def write(self, piece: Any) -> None:
        self.nbytes += memoryview(piece).nbytes
        if self.nbytes > _MAX_META:
            raise limit_error("1 GiB outside its tensors, and this has more")
        self.append(piece)


def _dump(value: object, buffers: Buffers) -> bytes:
    # Within Ray, its pickler also takes what only the driver's script defines.
    ray = sys.modules.get("ray")
    in_ray = ray is not None and hasattr(ray, "is_initialized") and ray.is_initialized()
    base = sys.modules["ray.cloudpickle"].CloudPickler if in_ray else pickle.Pickler
    file = _Pickle()
    pickler = _pickler_over(base)(file, protocol=5)
    pickler.buffers = buffers
    pickler.dump(value)
    return b"".join(file)


def _add_list(items: Any, buffers: Buffers) -> list[int] | None:
    """Ray hands over every value as a list of tensors, which needs no pickler."""
    if not items or type(items[0]) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return None
    from tensorway._values import tensors

    return tensors.add_all(items, buffers)


def _meta(buffers: Buffers, skeleton: bytes | list[int] | None, places: bytes | None) -> bytes:
    fields = (buffers.specs, skeleton, places)
    if not (buffers.shards or buffers.expansions or buffers.replicas):
        return pickle.dumps(fields, 5)
    expansions = {buffer: tuple(how) for buffer, how in buffers.expansions.items()}
    return pickle.dumps((*fields, buffers.shards, expansions, buffers.replicas), 5)


def pack(
    value: object, lend: bool, snapshot: bool = False, compact: bool = False
) -> tuple[bytes, list[Memory], list[object]]:
    """The metadata, the memory of each buffer, and what keeps that memory in place.

    With `snapshot`, the memory of a tensor on a device is that of a copy there. With `compact`,
    the buffer of an expanded tensor is its base.
    """
    buffers = Buffers(lend, snapshot, compact)
    kind: Any = type(value)
    paused = False
    try:
        reduce = _reducer_for(kind)
        if reduce is not None and reduce(value, buffers) in ((leaf, (0,)), (leaf, (0, False))):
            return _meta(buffers, None, None), buffers.memory, buffers.keep
        buffers = Buffers(lend, snapshot, compact)
        if kind is list and (indices := _add_list(value, buffers)) is not None:
            return _meta(buffers, indices, None), buffers.memory, buffers.keep
        found = find_tensors(value).items()
        if paused := len(found) > _MANY and gc.isenabled():
            gc.disable()
        skeleton, known = _dump(value, buffers), buffers.by_id
        places = {place: known[id(tensor)][0] for place, tensor in found if id(tensor) in known}
        meta = _meta(buffers, skeleton, _dump(places, buffers))
    except (Error, MemoryError):
        raise
    except RecursionError:
        limit = f"the nesting that Python's recursion limit of {sys.getrecursionlimit()} allows"
        raise UnsendableError(f"cannot send value: it has more than {limit}") from None
    except Exception as error:
        place, culprit, cause = _find_unpicklable((), value, error, set())
        what = f"{format_path('value', place)}, a {type(culprit).__name__},"
        ours = isinstance(culprit, shards.leaf_types()) and str(cause).startswith(("is ", "has "))
        message = (
            f"cannot send {what} which {cause}" if ours else f"cannot send {what[:-1]}: {cause}"
        )
        raise UnsendableError(message) from cause
    finally:
        if paused:
            gc.enable()
    return meta, buffers.memory, buffers.keep


def _find_unpicklable(
    place: Place, value: object, error: Exception, seen: set[int]
) -> tuple[Place, object, Exception]:
    """The innermost part of `value` that cannot be pickled by itself, and why."""
    if isinstance(error, RecursionError) or isinstance(value, type):
        return place, value, error
    seen.add(id(value))
    for key, child in children(value) or getattr(value, "__dict__", {}).items():
        if id(child) not in seen:
            try:
                _dump(child, Buffers(lend=False))
            except Exception as inner:
                found = _find_unpicklable((*place, key), child, inner, seen)
                # A child that only leads back to a parent is not itself at fault.
                if found[1] is not child or not any(id(c) in seen for _, c in children(child)):
                    return found
    return place, value, error
