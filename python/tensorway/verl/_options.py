"""What ``engine_kwargs.tensorway`` may hold."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch

from tensorway._errors import ConfigError
from tensorway._runtime import process
from tensorway._runtime.settings import seconds
from tensorway._values.casts import cast_of, names_a_scale

NAME = "tensorway"


@dataclasses.dataclass(frozen=True)
class Options:
    delta: bool = False
    relay: bool = True
    dtype: str | None = None
    keep_float32: tuple[str, ...] = ()
    timeout: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        options, where = dataclasses.asdict(cls()), f"engine_kwargs.{NAME}"
        for name in given.keys() - options.keys():
            known = ", ".join(options)
            raise ConfigError(f"{where} has no option {name!r}; its options are {known}")
        options.update(given)
        for name in "delta", "relay":
            if not isinstance(options[name], bool):
                raise ConfigError(f"{where}.{name} is {options[name]!r}, but must be true or false")
        keep = options["keep_float32"]
        patterns = (
            tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
        )
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError(f"{where}.keep_float32 is {keep!r}, but must be a list of patterns")
        dtype, timeout = cast_of(options["dtype"]), seconds(f"{where}.timeout", options["timeout"])
        return cls(options["delta"], options["relay"], dtype, patterns, timeout)

    @property
    def limit(self) -> float:
        """The `timeout`, or the setting of that name."""
        return process.node().timeout if self.timeout is None else self.timeout

    def cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Rounds a weight to `dtype`, unless a rollout may keep it in float32.

        That goes for the scales of quantized weights, and for vectors such as a router's bias.
        Vectors are too small a share of a model for a cast to save anything.
        """
        if self.dtype is None or tensor.dtype != torch.float32 or tensor.dim() < 2:
            return tensor
        if names_a_scale(name) or any(fnmatch.fnmatchcase(name, p) for p in self.keep_float32):
            return tensor
        return tensor.to(getattr(torch, self.dtype))
