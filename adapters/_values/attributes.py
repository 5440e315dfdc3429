"""Keeping a container's attributes in step with its items."""

import contextlib
import functools
import operator
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch


class Placeholder:
    """Stands for a tensor that travels apart from its container, also in the attributes that mirror it."""


DISTINCT = (torch.Tensor, np.ndarray, np.number, Placeholder)
"""Leaves that are one object only if the program made them so. Python also shares equal numbers and strings."""

_EQUAL_BY_VALUE = (int, float, complex)
_DEEPEST_MIRROR = 2  # as in `self.pairs = [(a, b)]`


def of(instance: Any) -> dict[str, Any]:
    """What is in its `__dict__` and its slots."""
    found = dict(getattr(instance, "__dict__", ()))
    for base in type(instance).__mro__:
        if vars(base).get("__slots__"):
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # the slot is empty
                        found[name] = slot.__get__(instance)
    return found


def update(
    result: Any, original: Any, old: Mapping[Any, Any], new: Mapping[Any, Any], replaced: Mapping[int, Any]
) -> None:
    """`result` is `original`, or a copy, with `new` items. Make the attributes that mirrored the `old` ones follow.

    `replaced` has the new version of each container and `DISTINCT` leaf, by the id of the old one.
    """
    own = of(result)
    for name, held in (of(original) | own).items():
        key = name if name in new else name.lstrip("_") if type(name) is str else name
        if key in new and _is_same(held, old[key]):
            updated = new[key]
        elif name in new and held is new[name]:
            continue
        elif isinstance(getattr(type(result), str(name), None), functools.cached_property):
            vars(result).pop(name, None)  # it was computed from the old items
            continue
        elif type(held) is dict and held.keys() == old.keys() and all(_is_same(held[each], old[each]) for each in old):
            updated = {each: new[each] for each in held}
        else:
            updated = _with_replaced(held, replaced, _DEEPEST_MIRROR)
        if updated is not held or name not in own:
            _store(result, name, updated)


def add_missing(result: Any, other: Any) -> None:
    own = of(result)
    for name, held in of(other).items():
        if name not in own:
            _store(result, name, held)


def _is_same(attribute: Any, item: Any) -> bool:
    """A pickle keeps other objects one, but makes two of a number. Comparing the text also matches NaN."""
    return attribute is item or (type(attribute) is type(item) in _EQUAL_BY_VALUE and repr(attribute) == repr(item))


def _with_replaced(held: Any, replaced: Mapping[int, Any], depth: int) -> Any:
    """`held` itself, unless it is or holds something that has been replaced."""
    if id(held) in replaced:
        return replaced[id(held)]
    kind = type(held)
    if not depth or kind not in (list, tuple, dict):
        return held
    old = held.values() if kind is dict else held
    new = [_with_replaced(item, replaced, depth - 1) for item in old]
    if all(map(operator.is_, new, old)):
        return held
    return dict(zip(held, new, strict=True)) if kind is dict else kind(new)


def _store(instance: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` or property, which may be read-only or may write to the items."""
    slot = getattr(type(instance), str(name), None)
    if isinstance(slot, MemberDescriptorType):
        slot.__set__(instance, value)
    else:
        vars(instance)[name] = value
