"""The private names of other libraries that Tensorway uses, and the checks that they exist.

No code outside this package uses such a name. Importing this module imports none of the libraries.
"""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from tensorway._errors import ConfigError

_OLDEST = {"torch": "2.11", "ray": "2.55", "TransferQueue": "0.1.11", "verl": "0.9.1"}


def is_older(version: str, oldest: str) -> bool:
    """A nightly build or a release candidate counts as the release that it leads to."""
    from packaging.version import Version  # Here, so that `import tensorway` does not load it.

    return Version(Version(version).base_version) < Version(oldest)


def require_version(package: str, version: str) -> None:
    if is_older(version, oldest := _OLDEST[package]):
        raise ConfigError(
            f"Tensorway needs {package} {oldest} or later, and this is {version}; "
            f"run: pip install '{package}>={oldest}'"
        )


def require_names(feature: str, library: str, made_for: str, names: Iterable[str]) -> None:
    """Raises unless `find` finds each of `names`. `library` includes its installed version."""
    for name in names:
        try:
            find(name)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"{feature} does not support {library}, which lacks "
                f"{name.replace(':', '.').replace('/', ': ')}; it was made for {made_for}, and the "
                "rest of Tensorway works without it"
            ) from error


def find(name: str) -> Any:
    """Looks up ``module``, ``module:object.attribute`` or ``module:function/used``.

    The last also checks that the function's code has the name or the string `used`. That is how the
    attributes of instances are checked without making an instance.
    """
    module, _, rest = name.partition(":")
    path, _, used = rest.partition("/")
    __import__(module)  # Unlike `import_module`, this does not raise on a circle of import locks.
    found: Any = sys.modules[module]
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    if used:
        code = inspect.unwrap(found).__code__
        if used not in (*code.co_names, *code.co_varnames, *code.co_consts):
            raise AttributeError(used)
    return found
