"""Caches that are bounded by the memory that they hold, since one entry may describe thousands of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

V = TypeVar("V")
F = TypeVar("F", bound=Callable[..., Any])

BUDGET = 16 << 20
"""The most bytes that one cache holds."""

_ENTRY_OVERHEAD = 1024

_caches: list[Cache[Any]] = []


class Cache(dict[Hashable, V]):
    """A dict that is emptied when it is full. With no recency to track, a lookup needs no lock and no Python call."""

    def __init__(self) -> None:
        self._size = 0
        _caches.append(self)

    def put(self, key: Hashable, value: V, size: int = 0) -> V:
        """Store `value` and return it. `size` estimates the bytes of the key and the value."""
        size += _ENTRY_OVERHEAD
        if size <= BUDGET:
            if self._size + size > BUDGET:
                self.clear()
            self._size += size
            self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self._size = 0


def cached(size: Callable[..., int]) -> Callable[[F], F]:
    """Like `functools.cache`, for positional arguments. `size(*arguments)` estimates the bytes of an entry."""

    def decorate(function: F) -> F:
        cache: Cache[Any] = Cache()

        @functools.wraps(function)
        def lookup(*arguments: Hashable) -> Any:
            found = cache.get(arguments)
            return cache.put(arguments, function(*arguments), size(*arguments)) if found is None else found

        return cast(F, lookup)

    return decorate


def clear_all() -> None:
    for cache in _caches:
        cache.clear()
