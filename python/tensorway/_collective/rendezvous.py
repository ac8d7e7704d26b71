"""Key-value stores as a place for ranks to meet."""

from typing import Any, Protocol


class KeyValueStore(Protocol):
    """Such as ``torch.distributed.TCPStore`` or ``redis.Redis``."""

    def set(self, key: str, value: Any, /) -> object: ...

    def get(self, key: str, /) -> Any: ...


class StoreAdapter:
    """Wraps a user's store, so that `get` gives ``None`` for a key that is not there yet.

    If no two groups can have one name in it, forming spends no time looking for a second group.
    """

    def __init__(self, store: KeyValueStore, *, has_unique_names: bool = False) -> None:
        if not (hasattr(store, "set") and hasattr(store, "get")):
            raise TypeError(
                "the rendezvous must be 'host:port' or a store with set and get, "
                f"not {type(store).__name__}"
            )
        self._store, self.has_unique_names = store, has_unique_names

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        # torch's stores would block in `get`, and ignore our deadline and Ctrl-C.
        if hasattr(self._store, "check") and not self._store.check([key]):
            return None
        try:
            value = self._store.get(key)
        except (LookupError, FileNotFoundError, TimeoutError):
            return None
        return value.encode() if isinstance(value, str) else value and bytes(value)
