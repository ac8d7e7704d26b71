"""The key of a sample in the store: its global index, and its partition.

TransferQueue gives a cleared sample's index to the next new one. With the partition in the key, a
late call for one partition can neither read nor change a sample of another.
"""

import functools
import hashlib
import re
from collections.abc import Iterable

from tensorway._errors import Error

_SUFFIX = re.compile(r"@[0-9a-f]{16}(?=')")


@functools.lru_cache(maxsize=1024)
def suffix(partition: str) -> str:
    """A digest, since a partition's name may be longer than a key."""
    name = partition.encode(errors="surrogatepass")
    return f"@{hashlib.blake2b(name, digest_size=8).hexdigest()}"


def of_samples(indexes: Iterable[int], partitions: Iterable[str]) -> list[str]:
    return [f"{index}{end}" for index, end in zip(indexes, map(suffix, partitions), strict=True)]


def index_of(key: str) -> str:
    return key.partition("@")[0]


def by_index(error: Error) -> None:
    """Makes `error` name samples as TransferQueue does."""
    error.keys = list(map(index_of, error.keys))
    error.args = (_SUFFIX.sub("", str(error)),)
