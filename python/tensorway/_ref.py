"""The handle on a value."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, final

from tensorway import _native
from tensorway._objects import async_wait, tokens
from tensorway._objects.holds import pin
from tensorway._objects.tokens import Source
from tensorway._plan.parts import Part, Path
from tensorway._reading import Value
from tensorway._runtime import process
from tensorway._runtime.settings import Seconds, seconds
from tensorway._values import steps
from tensorway._values.places import format_path


@final
class Ref:
    """Names a value made by :func:`put` or :func:`merge`, or a part of one. It pickles.

    Indexing gives a ref to just those bytes, and asks nobody until it is used::

        tw.get(ref["wte.weight"][:128, 4:8])

    The value is freed once the last ref to it has been dropped, here and wherever Ray has taken
    one. Nobody can count a token or a plain pickle, so after making one, release the value. Both
    hold their source's secret: treat them like passwords. As a context manager, a ref releases the
    value on leaving::

        with tw.put(weights) as ref:
            ray.get([worker.load.remote(ref) for worker in workers])
    """

    __module__ = "tensorway"
    __slots__ = ("__weakref__", "_path", "_value", "_whole")
    __iter__ = None

    def __init__(self, source: Source | Value, path: Path = (), /) -> None:
        if isinstance(source, _native.Ticket | _native.Merged):
            source = Value(source)
        elif not isinstance(source, Value):
            raise TypeError("a Ref comes from tensorway.put or Ref.from_token")
        self._value, self._path = source, path
        held = source.source
        self._whole = held if not path and isinstance(held, _native.Ticket) else None
        """The ticket, if this is all of one source's value."""

    @property
    def _source(self) -> Source:
        return self._value.source

    @property
    def _tickets(self) -> list[_native.Ticket]:
        return self._value.tickets

    def _unheld(self) -> "Ref":
        """An equal ref that does not keep the value alive, and so pickles without pinning it."""
        return Ref(self._source, self._path)

    def _part(self) -> Part:
        return self._value.part(self._path)

    def __getitem__(self, key: Any) -> "Ref":
        return self._then(steps.frozen(key))

    def _then(self, step: object) -> "Ref":
        return Ref(self._value, (*self._path, step))

    def reshape(self, *shape: int | Sequence[int]) -> "Ref":
        """A ref to the tensor's elements in another shape, in which one size may be -1.

        Like indexing it moves nothing, and a get then moves only the elements that are left::

            keys = ref["qkv"].reshape(groups, 3, -1, hidden)[:, 1].reshape(-1, hidden)
        """
        return self._then(steps.call("reshape", *shape))

    def view(self, *shape: int | Sequence[int]) -> "Ref":
        """The same as :meth:`reshape`, whatever the tensor's strides."""
        return self.reshape(*shape)

    def narrow(self, dim: int, start: int, length: int) -> "Ref":
        """A ref to `length` of the tensor's indices along `dim`, from `start`."""
        return self._then(steps.call("narrow", dim, start, length))

    def transpose(self, dim0: int, dim1: int) -> "Ref":
        """A ref to the tensor with two dimensions swapped."""
        return self._then(steps.call("transpose", dim0, dim1))

    def permute(self, *dims: int | Sequence[int]) -> "Ref":
        """A ref to the tensor with its dimensions in this order."""
        return self._then(steps.call("permute", *dims))

    def items(self) -> list[tuple[Any, "Ref"]]:
        """Each of :meth:`keys`, with the ref to what it holds."""
        return [(key, self._then(key)) for key in self.keys()]

    def keys(self) -> list[Hashable]:
        """The keys of a mapping, the fields of a dataclass or the indices of a list.

        Like `shape` and `dtype` it asks the source once, and fetches no tensor.
        """
        return self._part().keys()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that this names."""
        return self._part().shape

    @property
    def dtype(self) -> Any:
        """The dtype of the tensor that this names, as torch's or numpy's."""
        return self._part().dtype

    @property
    def nbytes(self) -> int:
        """The size of the tensors that this names, with tied ones counted once."""
        return self._part().nbytes if self._whole is None else self._whole.nbytes

    @property
    def label(self) -> str | None:
        """The label given to :func:`put`; for a merged ref, to the first."""
        return self._tickets[0].label

    def release(self, timeout: Seconds | None = None) -> None:
        """Releases the value, from any process. It is harmless if the value has gone already.

        On a part it releases the whole, and on a merged ref every shard.
        Once this returns, any get of the value has all its bytes or raises `ReleasedError`.
        """
        self._call(_native.Node.release, timeout)

    def done(self, timeout: Seconds | None = None) -> None:
        """Counts one of the value's ``readers`` as finished. The last releases it."""
        self._call(lambda node, *rest: node.done(os.urandom(16), *rest), timeout)

    def wait(self, timeout: Seconds | None = None) -> None:
        """Blocks until the value has been released or its source has exited.

        Raises:
            DeadlineError: ``timeout``, by default the setting of that name, ran out first. The
                message says which readers have finished.
        """
        self._call(_native.Node.wait, timeout)

    async def wait_async(self, timeout: Seconds | None = None) -> None:
        """Like :meth:`wait`, without blocking the event loop."""
        node = process.node()
        limit = node.timeout if timeout is None else min(seconds("timeout", timeout) or 0, 1e9)
        await async_wait.wait(self._tickets, limit)
        process.collect_mail(node)

    def _call(
        self,
        method: Callable[[_native.Node, list[_native.Ticket], float | None], None],
        timeout: Seconds | None,
    ) -> None:
        node = process.node()
        method(node, self._tickets, seconds("timeout", timeout))
        process.collect_mail(node)

    def to_token(self) -> str:
        """The ref as one line of URL-safe text."""
        token = tokens.write(self._source, self._path)
        pin(self._value.holds)
        return token

    @classmethod
    def from_token(cls, token: str) -> Self:
        """Reads what :meth:`to_token` gave.

        Raises:
            MismatchError: The token is damaged, or of another format version.
        """
        return cls(*tokens.read(token))

    def __reduce__(self) -> tuple[object, ...]:
        if self._whole is None:
            return Ref, (self._value, self._path)
        return _from_bytes, (self._whole.to_bytes(),), self._value.export()

    def __setstate__(self, counted: Any) -> None:
        self._value.__setstate__(counted)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and (self._source, self._path) == (other._source, other._path)

    def __hash__(self) -> int:
        # Slices have no hash before Python 3.12.
        return hash((self._source, len(self._path)))

    def __repr__(self) -> str:
        part = f"{format_path('', self._path)} of " if self._path else ""
        return f"<tensorway.Ref {part}{self._source}>"


def as_refs(refs: Any, usage: str) -> Sequence[Ref]:
    items = refs if isinstance(refs, Sequence) and not isinstance(refs, str | bytes) else [refs]
    for item in items:
        if not isinstance(item, Ref):
            kind = type(item).__name__
            hint = {"ObjectRef": "; pass it to ray.get", "str": "; see Ref.from_token"}
            raise TypeError(f"{usage}, not {kind}{hint.get(kind, '')}")
    return items


def _from_bytes(data: bytes) -> Ref:
    """Pickles name this function and its module, so neither can be renamed.

    It is not a class method, whose code Ray's pickler would put into every ref.
    """
    return Ref(_native.Ticket.from_bytes(data))
