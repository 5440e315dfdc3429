"""Taking a value apart into leaves, in an order that all members share, and putting it together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .._signals import reraise_if_from_handler
from .attributes import DISTINCT
from .containers import Branch, put_together, take_apart

MAX_DEPTH = 64

Path = tuple[Any, ...]
"""The keys, indices and field names that lead to a leaf."""

_LEAVES = (torch.Tensor, float, int, np.ndarray, np.generic, str, bytes, bytearray, type(None), type)
_COMMON = frozenset([*_LEAVES, torch.nn.Parameter])  # a faster test than isinstance


class Nest:
    """A value flattened into `leaves`, like a pytree. With `iterables`, any ordered iterable counts as a list.

    Mappings, lists, tuples and dataclasses are always containers. Deques and namespaces are leaves unless
    `open_objects`, and the types that are registered with torch's pytree need `open_registered` too.
    """

    _may_have_attributes = False

    def __init__(
        self, value: Any, *, iterables: bool = False, open_objects: bool = True, open_registered: bool = True
    ) -> None:
        self.leaves: list[Any] = []
        self.structure: list[Hashable] = []  # a cheap key for caches: equal only if the outlines are
        self._flags = (iterables, open_objects, open_objects and open_registered)
        (self._root,) = self._take_apart([value], 0)

    @property
    def is_leaf(self) -> bool:
        return self._root is None

    def paths(self) -> list[Path]:
        return list(_paths(self._root, ()))

    def branches(self) -> Iterator[Branch]:
        """Its containers."""
        return _branches(self._root)

    def outline(self, descriptions: Iterable[str]) -> str:
        """The structure as text, with these for its leaves. Equal structures give equal texts."""
        return _outline(self._root, iter(descriptions))

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A new value with this structure, these leaves, and the same container types."""
        if not self._may_have_attributes:
            return _rebuild(self._root, iter(leaves), {})
        leaves = list(leaves)
        replaced = {id(old): new for old, new in zip(self.leaves, leaves, strict=True) if isinstance(old, DISTINCT)}
        return _rebuild(self._root, iter(leaves), replaced)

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

    def places(self) -> list[str]:
        """Where each leaf is, as in `value['loss'][0]`."""
        return list(_places(self._root, "value"))

    def place(self, index: int) -> str:
        return self.places()[index]

    def _take_apart(self, values: list[Any], depth: int) -> list[Branch | None]:
        """Replace each value by its branch, or by None if it is a leaf."""
        if depth > MAX_DEPTH and values:
            raise TypeError(f"the value holds itself, or is nested more than {MAX_DEPTH} deep; flatten it")
        for index, value in enumerate(values):
            is_leaf = type(value) in _COMMON or isinstance(value, _LEAVES)
            branch = values[index] = None if is_leaf else take_apart(value, *self._flags)
            if branch is None:
                self.leaves.append(value)
            else:
                self._may_have_attributes |= type(value) not in (dict, list, tuple)
                self.structure.append((depth, len(self.leaves), branch.opener, branch.labels))
                self._take_apart(branch.children, depth + 1)
        return values


def leaves_of(value: Any) -> list[Any]:
    """Its leaves, or none if it is nested too deeply to search."""
    try:
        return Nest(value).leaves
    except TypeError as error:
        reraise_if_from_handler(error)
        return []


def _outline(branch: Branch | None, descriptions: Iterator[str]) -> str:
    if branch is None:
        return next(descriptions)
    labelled = zip(branch.labels, branch.children, strict=True)
    items = [label + (_outline(child, descriptions) if child else next(descriptions)) for label, child in labelled]
    return branch.opener + ", ".join(items) + branch.closer


def _branches(branch: Branch | None) -> Iterator[Branch]:
    if branch:
        yield branch
        for child in filter(None, branch.children):
            yield from _branches(child)


def _paths(branch: Branch | None, here: Path) -> Iterator[Path]:
    if branch is None:
        yield here
        return
    for key, child in zip(branch.keys, branch.children, strict=True):
        yield from _paths(child, (*here, key))


def _places(branch: Branch | None, here: str) -> Iterator[str]:
    if branch is None:
        yield here
        return
    for key, label, child in zip(branch.keys, branch.labels, branch.children, strict=True):
        yield from _places(child, f"{here}.{key}" if label.endswith("=") else f"{here}[{key!r}]")


def _rebuild(branch: Branch | None, leaves: Iterator[Any], replaced: dict[int, Any]) -> Any:
    if branch is None:
        return next(leaves)
    items = [_rebuild(child, leaves, replaced) if child else next(leaves) for child in branch.children]
    result = put_together(branch, items, replaced)
    if type(branch.original) is not tuple:  # Python shares equal constant tuples
        replaced[id(branch.original)] = result
    return result
