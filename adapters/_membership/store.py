"""The key-value store that carries control messages: text only, and never anything pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .._locks import Lock


class Store(Protocol):
    """The part of torch's stores that we use. Every supported version of torch has it.

    Never store an empty value: torch's server without libuv takes 200 ms to send one.
    """

    def set(self, key: str, value: str, /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def wait(self, keys: list[str], /) -> None: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def delete_key(self, key: str, /) -> bool: ...


S = TypeVar("S", bound=Store, covariant=True)


class StoreConnector(Generic[S]):
    """Opens connections to one store. Each costs the store's host a file descriptor, so most users share one."""

    def __init__(self, connect: Callable[[], S]) -> None:
        self._connect = connect
        self._shared: S | None = None
        self._lock = Lock()

    def shared(self) -> S:
        """For requests that never wait for a key."""
        with self._lock:
            if self._shared is None:
                self._shared = self._connect()
            return self._shared

    def dedicated(self) -> S:
        """For a user that waits for keys, since that blocks the connection."""
        return self._connect()

    def close(self) -> None:
        self._shared = None


_UNSET = "\x00"


def peek(store: Store, key: str) -> str | None:
    """Read a key without waiting for it."""
    # Swapping a value for itself changes nothing, and unlike check-then-get it cannot race with a delete.
    value = store.compare_set(key, _UNSET, _UNSET).decode()
    return None if value == _UNSET else value


def enqueue(store: Store, queue: str, line: str) -> None:
    """A queue is one key with a line for each entry, so that adding an entry is a single step."""
    store.append(queue, f"\n{line}")
    store.set(f"{queue}/wake", "1")


def dequeue(store: Store, queue: str) -> str:
    """Wait for the next entry, as the queue's only reader."""
    while True:
        value = peek(store, queue) or ""
        if entries := value.split("\n")[1:]:
            rest = "\n".join(["queue", *entries[1:]])  # the first line keeps the value from being empty
            if store.compare_set(queue, value, rest).decode() == rest:  # otherwise one was added meanwhile
                return entries[0]
        else:
            store.wait([f"{queue}/wake"])
            store.delete_key(f"{queue}/wake")
