"""What is refused on the driver, before anything is submitted or bound."""

import operator
from collections.abc import Sequence
from typing import Any

from ray.actor import ActorHandle

from tensorway._errors import ConfigError


def listed(name: str, items: Any, kind: type, what: str) -> list[Any]:
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    if not items:
        raise ConfigError(f"{name} is empty, but a collective needs at least one rank")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(f"{name}[{index}] must be {what}, not {type(item).__name__}")
    return list(items)


def distinct_actors(name: str, actors: Any) -> list[Any]:
    members = listed(name, actors, ActorHandle, "an actor handle")
    seen: dict[Any, int] = {}
    for index, actor in enumerate(members):
        if (first := seen.setdefault(actor, index)) != index:
            raise ConfigError(f"{actor} is both {name}[{first}] and {name}[{index}]")
    return members


def root_rank(root: Any, name: str, members: list[Any]) -> int:
    """`root` is one of `members`, or its index."""
    if hasattr(type(root), "__index__"):
        if not 0 <= operator.index(root) < len(members):
            raise ConfigError(f"root is {root}, but {name} has {len(members)} entries")
        return operator.index(root)
    if root not in members:
        shown = root if isinstance(root, ActorHandle) else f"a {type(root).__name__}"
        raise ConfigError(f"the root, {shown}, is not one of the {name}")
    return members.index(root)
