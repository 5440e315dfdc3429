"""The key-value store that carries control messages: text only, and never anything pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias


class Store(Protocol):
    """The part of torch's stores that we use. A store borrowed from the program may lack the queues."""

    def set(self, key: str, value: str, /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def wait(self, keys: list[str], /) -> None: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def delete_key(self, key: str, /) -> bool: ...
    def list_keys(self) -> list[str]: ...
    def queue_push(self, key: str, value: str, /) -> None: ...
    def queue_len(self, key: str, /) -> int: ...
    def queue_pop(self, key: str, block: bool, /) -> bytes: ...


StoreFactory: TypeAlias = Callable[[], Store]
"""Opens a new client. A blocking read holds its client, so each thread that blocks needs its own."""

_UNSET = "\x00"


def peek(store: Store, key: str) -> str | None:
    """Read a key without waiting for it."""
    # Swapping a value for itself changes nothing, and unlike check-then-get it cannot race with a delete.
    value = store.compare_set(key, _UNSET, _UNSET).decode()
    return None if value == _UNSET else value


def enqueue(store: Store, queue: str, text: str) -> None:
    store.queue_push(queue, text)
    store.set(f"{queue}/wake", "1")


def dequeue(store: Store, queue: str) -> bytes:
    """Wait for the next entry, as the queue's only reader."""
    # A blocking pop would leak: TCPStore's server remembers each one that had to wait, until the client disconnects.
    while not store.queue_len(queue):
        store.wait([f"{queue}/wake"])
        store.delete_key(f"{queue}/wake")
    return store.queue_pop(queue, False)
