"""The steps of a ref's path that are not plain keys."""

import dataclasses
import operator
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of one of a ref's methods, such as ``reshape``."""

    method: str
    arguments: tuple[int, ...]

    def __str__(self) -> str:
        return f".{self.method}({', '.join(map(str, self.arguments))})"


@dataclasses.dataclass(frozen=True)
class Indices:
    """A list of indices. Unlike a list it can be hashed, and unlike an array compared."""

    items: tuple[int, ...]
    mask_length: int | None = None
    """Set if they were given as a mask, which must be as long as what it indexes."""

    def __repr__(self) -> str:
        more = ", ..." * (len(self.items) > _MAX_LISTED)
        return f"[{', '.join(map(str, self.items[:_MAX_LISTED]))}{more}]"


_MAX_LISTED = 8


def call(method: str, *arguments: Any) -> Call:
    """Takes integers, or one sequence of them, as torch's methods do."""
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple):
        arguments = tuple(arguments[0])
    try:
        return Call(method, tuple(map(operator.index, arguments)))
    except TypeError:
        raise TypeError(f"{method} takes integers, not {arguments}") from None


def frozen(key: Any, ranges: bool = False) -> Any:
    """`key`, with `Indices` for any list, array or tensor of integers or booleans in it.

    A range may be a dict's key, so it stays unless `ranges` says that it is an index.
    """
    if type(key) is tuple:
        return tuple(frozen(item, ranges) for item in key)
    if isinstance(key, range):
        return Indices(tuple(key)) if ranges else key
    if not (isinstance(key, list) or getattr(key, "ndim", None) == 1):
        return key
    if str(getattr(key, "dtype", "")) == "torch.uint8":  # torch reads it as a mask.
        key = key.bool()
    array = np.asarray(key.tolist() if hasattr(key, "tolist") else key)
    if array.ndim == 1 and array.dtype.kind == "b":
        return Indices(tuple(np.flatnonzero(array).tolist()), len(array))
    if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
        return Indices(tuple(array.tolist()))
    return key
