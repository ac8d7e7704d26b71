"""Turns a value into metadata and the memory of its tensors."""

import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorway import _native
from tensorway._compat import tensordict
from tensorway._errors import Error, MismatchError, UnsendableError
from tensorway._values import arrays, casts, collector, shards
from tensorway._values.dense import PLAIN_TYPES, Memory, Spec, framework, leaf
from tensorway._values.expansion import Expansion
from tensorway._values.places import ATOMS, Place, children, format_path, limit_error, list_tensors

_T = TypeVar("_T")
Packed: TypeAlias = tuple[bytes, list[Memory], list[object]]

_MAX_META = 1 << 30
"""As in the wire format."""


class Buffers:
    """The distinct dense tensors of one value."""

    def __init__(
        self, lend: bool, snapshot: bool = False, compacts: bool = False, dtype: str | None = None
    ) -> None:
        self.lend, self.snapshot = lend, snapshot
        self.compacts = compacts
        """Whether an expanded tensor is added as its base."""
        self.table = _native.BufferTable(PLAIN_TYPES, leaf, lend)
        """Each buffer's spec and memory, and what must live for as long as that is read."""
        self.shards: dict[int, shards.Position] = {}
        self.expansions: dict[int, Expansion] = {}
        self.replicas: dict[int, int] = {}
        self.dtype = dtype
        """What the value is to be cast to."""
        self.on_devices: dict[int, Any] = {}
        """With a `dtype`, the tensor of each buffer on a device. None has had its snapshot yet."""
        self.casts: dict[int, casts.Cast] = {}
        """The buffers that the core is to convert. Their specs say what they become."""
        self._role: Hashable = None

    def cast(self, places: dict[Place, int]) -> None:
        """Has the buffers, which are all there, take the `dtype`."""
        specs, keep = self.table.specs, self.table.keep
        scales = casts.scales(specs, places)
        for index, spec in enumerate(specs):
            if cast := None if index in scales else casts.between(spec, self.dtype):
                try:
                    specs[index] = framework(spec[0]).cast(spec, cast[1])
                except ValueError as error:
                    place = next((place for place, at in places.items() if at == index), ())
                    raise MismatchError(f"{format_path('value', place)} {error}") from None
            # The core would have to bring a device's bytes to the host to convert them.
            if index in self.on_devices and (self.snapshot or (cast and self.lend)):
                from tensorway._values import tensors

                self.table.memory[index] = tensors.snapshot(self.on_devices[index], specs[index])
                keep[index] = None
            elif cast:
                self.casts[index] = cast

    def _in_role(self, view: Hashable) -> Hashable:
        return view if self._role is None else (view, self._role)

    def find(self, tensor: object, address: int, view: Hashable) -> int | None:
        """The buffer of an identical view, if there has been one."""
        if (index := self.table.find(address, self._in_role(view))) is not None:
            self.table.assign(tensor, index)
        return index

    def add(
        self, tensor: object, address: int, view: Hashable, spec: Spec, memory: Memory, keep: object
    ) -> int:
        index = self.table.add(address, self._in_role(view), spec, memory, keep)
        self.table.assign(tensor, index)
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
        self.table.assign(original, index)
        return index

    def add_base(
        self, original: object, base: _T, how: Expansion, add: Callable[[_T, "Buffers"], int]
    ) -> int:
        index = self.add_as(("base", how), original, base, add)
        self.expansions[index] = how
        return index

    def stand_in(self, original: object, plain: _T, add: Callable[[_T, "Buffers"], int]) -> _T:
        """Notes that `plain` is to be pickled for the bytes of `original`, and returns it."""
        self.table.assign(original, add(plain, self))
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
        if issubclass(kind, sys.modules["tensordict"].TensorDictBase):
            return tensordict.reduce
    if "torch" in libraries:
        from tensorway._values import layouts

        return layouts.reduce if issubclass(kind, layouts.TYPES) else None
    return None


@functools.cache
def _pickler_over(base: Any) -> Any:
    usual = getattr(base, "reducer_override", lambda self, value: NotImplemented)

    class Pickler(base):  # type: ignore[misc]
        buffers: Buffers

        @property
        def reducer_override(self) -> Callable[[object], Any]:
            return functools.partial(self.buffers.table.reduce, self._reduce)

        def _reduce(self, value: object) -> Any:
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


def _dump(value: object, buffers: Buffers, has_memo: bool = True) -> bytes:
    # Within Ray, its pickler also takes what only the driver's script defines.
    ray = sys.modules.get("ray")
    in_ray = ray is not None and hasattr(ray, "is_initialized") and ray.is_initialized()
    base = sys.modules["ray.cloudpickle"].CloudPickler if in_ray else pickle.Pickler
    file = _Pickle()
    pickler = _pickler_over(base)(file, protocol=5)
    pickler.buffers, pickler.fast = buffers, not has_memo
    pickler.dump(value)
    return b"".join(file)


def _dump_places(places: list[Place], tensors: list[Any], buffers: Buffers) -> bytes:
    # The pickler's memo is a large hash table, and saves nothing if no key can occur twice.
    keys = itertools.chain.from_iterable(places)
    is_flat = set(map(len, places)) == {1} and ATOMS.issuperset(map(type, keys))
    return _dump(buffers.table.buffers_of(places, tensors), buffers, has_memo=not is_flat)


def _add_list(items: Any, buffers: Buffers) -> list[int] | None:
    """Ray hands over every value as a list of tensors, which needs no pickler."""
    if not items or type(items[0]) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return None
    from tensorway._values import tensors

    with collector.paused_for(len(items)):
        return tensors.add_all(items, buffers)


def _packed(buffers: Buffers, skeleton: bytes | list[int] | None, places: bytes | None) -> Packed:
    table = buffers.table
    fields: tuple[object, ...] = table.specs, skeleton, places
    if buffers.shards or buffers.expansions or buffers.replicas:
        expansions = {buffer: tuple(how) for buffer, how in buffers.expansions.items()}
        fields += buffers.shards, expansions, buffers.replicas
    return pickle.dumps(fields, 5), table.memory, table.keep


def pack(value: object, lend: bool, snapshot: bool = False, compact: bool = False) -> Packed:
    """The metadata, the memory of each buffer, and what keeps that memory in place.

    With `snapshot`, the memory of a tensor on a device is that of a copy there. With `compact`,
    the buffer of an expanded tensor is its base.
    """
    return pack_as(value, None, lend, snapshot, compact)[0]


def pack_as(
    value: object, dtype: str | None, lend: bool, snapshot: bool, compact: bool
) -> tuple[Packed, Buffers]:
    """Like `pack`, for a value that is to be cast to `dtype`."""
    buffers = Buffers(lend, snapshot, compact, dtype)
    kind: Any = type(value)
    try:
        if (reduce := _reducer_for(kind)) is not None:
            if reduce(value, buffers) in ((leaf, (0,)), (leaf, (0, False))):
                if dtype:
                    buffers.cast({})
                return _packed(buffers, None, None), buffers
            buffers = Buffers(lend, snapshot, compact, dtype)
        if kind is list and not dtype and (indices := _add_list(value, buffers)) is not None:
            return _packed(buffers, indices, None), buffers
        places, found = list_tensors(value)
        with collector.paused_for(len(found)):
            skeleton, by_place = _dump(value, buffers), _dump_places(places, found, buffers)
            if dtype:
                buffers.cast(buffers.table.buffers_of(places, found))
            return _packed(buffers, skeleton, by_place), buffers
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
