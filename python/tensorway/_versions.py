"""The oldest releases of optional packages that Tensorway works with."""

import re

from tensorway._errors import ConfigError

_OLDEST = {"torch": (2, 11), "ray": (2, 61), "TransferQueue": (0, 1, 11)}


def require(package: str, version: str) -> None:
    oldest = _OLDEST[package]
    if tuple(map(int, re.findall(r"\d+", version)[: len(oldest)])) < oldest:
        needed = ".".join(map(str, oldest))
        raise ConfigError(
            f"Tensorway needs {package} {needed} or later, and this is {version}; "
            f"run: pip install '{package}>={needed}'"
        )
