"""Has the ranks of a trainer, or the workers of an engine, succeed or fail together."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from tensorway._errors import Error

T = TypeVar("T")


def gather(item: T, groups: Sequence[Any]) -> list[T]:
    """Every rank's item. Each of `groups` is one axis of the mesh of ranks."""
    items = [item]
    for group in groups:
        lists: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(lists, items, group=group)
        items = [each for theirs in lists for each in theirs]
    return items


def run_together(step: Callable[[], T], groups: Sequence[Any], who: str) -> list[T]:
    """Runs `step` on each rank and returns all the results, or raises on every rank if any fails.

    `who` is what the other ranks' errors call this one.
    """
    if not groups:
        return [step()]
    try:
        result = step()
    except Exception as error:
        gather((None, (kind_of(error), f"{who}: {text_of(error)}")), groups)
        raise
    outcomes: list[tuple[T, tuple[type[Error], str] | None]] = gather((result, None), groups)
    for _, failure in outcomes:
        if failure is not None:
            raise failure[0](failure[1])
    return [result for result, _ in outcomes]


def kind_of(error: BaseException) -> type[Error]:
    """The public error of Tensorway that can stand for `error`."""
    public = (kind for kind in type(error).__mro__ if kind.__module__ == "tensorway")
    return next(public, Error)


def text_of(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
