"""Taking a value apart into leaves, in an order that all members share, and putting it together again."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from .._cache import Cache
from .._environment.signals import reraise_if_from_handler

MAX_DEPTH = 64

Path = tuple[Any, ...]
"""The keys, indices and field names that lead to a leaf."""

_LEAVES = (torch.Tensor, float, int, np.ndarray, np.generic, str, bytes, bytearray, type(None), type)
_COMMON = frozenset([*_LEAVES, torch.nn.Parameter])  # a faster test than isinstance


class _Branch(NamedTuple):
    original: Any
    keys: Sequence[Any]
    children: list[_Branch | None]  # None stands for the next leaf
    opener: str
    labels: tuple[str, ...]
    closer: str


class Nest:
    """A value flattened into `leaves`, like a pytree. With `iterables`, any ordered iterable counts as a list."""

    def __init__(self, value: Any, *, iterables: bool = False) -> None:
        self.leaves: list[Any] = []
        self.structure: list[Hashable] = []  # a cheap key for caches: equal only if the outlines are
        self._iterables = iterables
        (self._root,) = self._take_apart([value], 0)

    @property
    def is_leaf(self) -> bool:
        return self._root is None

    def paths(self) -> list[Path]:
        return list(_paths(self._root, ()))

    def outline(self, descriptions: Iterable[str]) -> str:
        """The structure as text, with these for its leaves. Equal structures give equal texts."""
        return _outline(self._root, iter(descriptions))

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A new value with this structure, these leaves, and the same container types."""
        return _rebuild(self._root, iter(leaves))

    def map(self, convert: Callable[[Any], Any]) -> list[Any]:
        """Convert every leaf. An error gets the leaf's place added to its message."""
        converted: list[Any] = []
        try:
            converted.extend(map(convert, self.leaves))
        except (TypeError, ValueError, OverflowError) as error:
            reraise_if_from_handler(error)
            if self._root is not None:
                error.args = (f"{error} (at {self.place(len(converted))})",)
            raise
        return converted

    def place(self, index: int) -> str:
        """Where a leaf is, as in `value['loss'][0]`."""
        return list(_places(self._root, "value"))[index]

    def _take_apart(self, values: list[Any], depth: int) -> list[_Branch | None]:
        """Replace each value by its branch, or by None if it is a leaf."""
        if depth > MAX_DEPTH and values:
            raise TypeError(f"the value holds itself, or is nested more than {MAX_DEPTH} deep; flatten it")
        for index, value in enumerate(values):
            branch = values[index] = None if type(value) in _COMMON or isinstance(value, _LEAVES) else self._open(value)
            if branch is None:
                self.leaves.append(value)
            else:
                self.structure.append((depth, len(self.leaves), branch.opener, branch.labels))
                self._take_apart(branch.children, depth + 1)
        return values

    def _open(self, value: Any) -> _Branch | None:
        """The branch for a container, with its items as children; None for a leaf."""
        if isinstance(value, Mapping):
            keys, labels = _sorted_keys(tuple(value))
            return _Branch(value, keys, [value[key] for key in keys], "{", labels, "}")
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = list(value._fields)
        else:
            if self._iterables and isinstance(value, Iterable) and not isinstance(value, Set | range):
                value = list(value)
            if not isinstance(value, list | tuple):
                return None
            opener, closer = "[]" if isinstance(value, list) else "()"
            return _Branch(value, range(len(value)), list(value), opener, ("",) * len(value), closer)
        children = [getattr(value, name) for name in fields]
        return _Branch(value, fields, children, f"{type(value).__name__}(", tuple(f"{name}=" for name in fields), ")")


def leaves_of(value: Any) -> list[Any]:
    """Its leaves, or none if it is nested too deeply to search."""
    try:
        return Nest(value).leaves
    except TypeError as error:
        reraise_if_from_handler(error)
        return []


_sorted_names: Cache[tuple[Sequence[Any], tuple[str, ...]]] = Cache()


def _sorted_keys(keys: tuple[Any, ...]) -> tuple[Sequence[Any], tuple[str, ...]]:
    """A mapping's keys in an order that does not depend on insertion, and their labels for the outline."""
    are_names = set(map(type, keys)) == {str}  # cache only strings: 1 == 1.0, and other keys may be large
    if are_names and (found := _sorted_names.get(keys)):
        return found
    labelled = sorted(((f"{_key_text(key)}: ", key) for key in keys), key=lambda pair: pair[0])
    found = [key for _, key in labelled], tuple(label for label, _ in labelled)
    return _sorted_names.put(keys, found, 160 * len(keys) + 2 * sum(map(len, keys))) if are_names else found


def _key_text(key: Any) -> str:
    """Text that is the same for equal keys, in every process."""
    if type(key) is str:
        return repr(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, key))},)"
    if isinstance(key, frozenset):
        return f"frozenset({', '.join(sorted(map(_key_text, key)))})"
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, str):
        return str.__repr__(key)
    return repr(int(key) if isinstance(key, int) or (isinstance(key, float) and key.is_integer()) else key)


def _outline(branch: _Branch | None, descriptions: Iterator[str]) -> str:
    if branch is None:
        return next(descriptions)
    labelled = zip(branch.labels, branch.children, strict=True)
    items = [label + (_outline(child, descriptions) if child else next(descriptions)) for label, child in labelled]
    return branch.opener + ", ".join(items) + branch.closer


def _paths(branch: _Branch | None, here: Path) -> Iterator[Path]:
    if branch is None:
        yield here
        return
    for key, child in zip(branch.keys, branch.children, strict=True):
        yield from _paths(child, (*here, key))


def _places(branch: _Branch | None, here: str) -> Iterator[str]:
    if branch is None:
        yield here
        return
    for key, label, child in zip(branch.keys, branch.labels, branch.children, strict=True):
        yield from _places(child, f"{here}.{key}" if label.endswith("=") else f"{here}[{key!r}]")


def _rebuild(branch: _Branch | None, leaves: Iterator[Any]) -> Any:
    if branch is None:
        return next(leaves)
    original, items = branch.original, [_rebuild(child, leaves) if child else next(leaves) for child in branch.children]
    if type(original) is list:
        return items
    if type(original) is dict:
        return original | dict(zip(branch.keys, items, strict=True))
    if isinstance(original, tuple):
        return getattr(original, "_make", type(original))(items)
    # Copying keeps whatever else the container has: its key order, a default factory, other attributes.
    # An unknown kind of mapping becomes a dict instead, because its copy might share storage with the original.
    unknown = isinstance(original, Mapping) and not isinstance(original, dict | UserDict)
    result: Any = dict(original) if unknown else copy.copy(original)
    if getattr(original, "__dict__", None) is original:  # a dict whose items are its attributes
        result.__dict__ = result
    for key, item in zip(branch.keys, items, strict=True):
        if isinstance(original, Mapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # also on a frozen dataclass
    return result
