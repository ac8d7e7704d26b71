"""What ``init_info`` and ``update_info`` may hold. They come as JSON, from anyone's client."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from tensorway._errors import ConfigError


def _require(name: str, value: object, kind: type | tuple[type, ...], what: str) -> None:
    # The value stays out of the message, since a token is a secret.
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be {what}, not a {type(value).__name__}")


def check_patterns(optional: Sequence[str]) -> None:
    _require("optional", optional, (list, tuple), "a list of patterns")
    for pattern in optional:
        _require("each entry of optional", pattern, str, "a pattern")


@dataclasses.dataclass(kw_only=True)
class ReadOptions:
    """As for a get."""

    relay: bool = True
    delta: bool = False

    def __post_init__(self) -> None:
        for name, flag in ("relay", self.relay), ("delta", self.delta):
            _require(name, flag, bool, "true or false")


@dataclasses.dataclass(repr=False)
class InitInfo(ReadOptions):
    prefetch: str | None = None
    """The token of an update to fetch now, while the engine generates."""
    receipt: str | None = None
    """The token of a ref on which each worker calls `done` when its prefetch has ended."""

    def __post_init__(self) -> None:
        for name, token in ("prefetch", self.prefetch), ("receipt", self.receipt):
            _require(name, token, (str, type(None)), "what Ref.to_token gives")
        super().__post_init__()
        if self.receipt is not None and self.prefetch is None:
            raise ConfigError("receipt goes with prefetch")


@dataclasses.dataclass(repr=False)
class UpdateInfo(ReadOptions):
    ref: str
    """The token of all of the model's tensors, by their names in a checkpoint."""
    optional: Sequence[str] = ()
    """Patterns for the names of vLLM's parameters that the update need not fill."""
    update_kind: ClassVar[str] = "dense"
    """vLLM 0.24's worker reads this."""

    def __post_init__(self) -> None:
        _require("ref", self.ref, str, "what Ref.to_token gives")
        super().__post_init__()
        check_patterns(self.optional)
