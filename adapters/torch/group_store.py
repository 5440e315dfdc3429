"""The store through which the members of a group exchange Gloo's and NCCL's addresses."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._membership.store import StoreClient
from .._waiting import polled

_Store: Any = dist.Store  # whose stubs differ between versions of torch


class GroupStore(_Store):  # type: ignore[misc]
    """A generation's part of the job's store, with the methods that Gloo calls.

    It polls where Gloo would block, so that all groups can use the shared connection, and it remembers which keys
    this rank has written. torch keeps only its C++ part alive, so whoever holds a Gloo context must hold this too.
    """

    def __init__(self, client: StoreClient, generation: str, timeout: timedelta, closed: threading.Event) -> None:
        super().__init__()
        self._client = client
        self._generation = generation
        self._timeout = timeout
        self._closed = closed
        self._store = dist.PrefixStore(generation, client.shared())
        self.written: set[str] = set()

    def dedicated(self, prefix: str) -> dist.Store:
        """A real store with its own connection, for NCCL: it blocks on its store, and uses it from its own threads."""
        self.written.add(f"{self._generation}/{prefix}/0")  # where NCCL's first rank writes the communicator's id
        return dist.PrefixStore(f"{self._generation}/{prefix}", self._client.connect())

    def shared(self, prefix: str) -> dist.Store:
        """A real store, for a `ProcessGroup` that the program may keep."""
        return dist.PrefixStore(prefix, self._store)

    def set(self, key: str, value: Any) -> None:
        self.written.add(f"{self._generation}/{key}")
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return self._store.check(list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        has_ended = polled(lambda: self._closed.is_set() or self.check(keys), longest_sleep=0.05)
        if not has_ended((timeout or self._timeout).total_seconds()) or self._closed.is_set():
            raise RuntimeError(f"a member has not sent its address ({', '.join(keys)})")
