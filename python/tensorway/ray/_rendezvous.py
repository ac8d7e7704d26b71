"""Forms groups through Ray's key-value store, and leaves no key behind."""

from tensorway._collective.group import Group
from tensorway._collective.rendezvous import StoreAdapter
from tensorway._compat.ray import runtime
from tensorway._native import Cancel


def join(
    rank: int,
    size: int,
    name: str,
    *,
    scope: str,
    timeout: float | None = None,
    cancel: Cancel | None = None,
) -> Group:
    """Groups of one name meet only within one `scope`. Names in the empty one must be unique."""
    store, group = _Store(scope), Group.__new__(Group)
    try:
        group._form(
            rank, size, StoreAdapter(store, has_unique_names=not scope), name, timeout, cancel
        )
    except BaseException:
        # On every rank, since rank 0 may be the one that has died.
        store.clear()
        raise
    if rank == 0:
        store.clear()
    return group


class _Store:
    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._seen: dict[str, bytes | None] = {}

    def set(self, key: str, value: bytes) -> None:
        self._seen[key := f"{self._scope}/{key}"] = value
        runtime.set_key(key, value)

    def get(self, key: str) -> bytes | None:
        key = f"{self._scope}/{key}"
        self._seen[key] = runtime.get_key(key)
        return self._seen[key]

    def clear(self) -> None:
        """Deletes what this rank has seen, unless a later group of the name has replaced it."""
        for key, value in self._seen.items():
            if value is not None and runtime.get_key(key) == value:
                runtime.delete_key(key)
