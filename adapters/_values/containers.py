"""Which objects are containers, what their items are, and how to make one like them with other items."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._cache import Cache
from ..torch import private
from . import attributes

_NUMERIC = (torch.Tensor, np.ndarray, np.number, np.bool_, int, float, complex)


class Branch(NamedTuple):
    """A container, with its items in an order that all members share."""

    original: Any
    keys: Sequence[Any]
    children: list[Any]
    opener: str
    labels: tuple[str, ...]
    closer: str
    unflatten: Callable[[list[Any]], Any] | None = None  # set if the type has its own way to be put together


def take_apart(value: Any, iterables: bool, open_objects: bool, open_registered: bool) -> Branch | None:
    """None if the value is a leaf. The flags are those of `Nest`."""
    if type(value) is dict:
        return _by_key(value)
    if type(value) is list:
        return _by_position(value)
    if open_registered and (branch := as_registered(value, in_place=iterables)):
        return branch
    if isinstance(value, Mapping):
        return _by_key(value)
    if dataclasses.is_dataclass(value):
        return _by_name(value, [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _by_name(value, value._fields)
    if iterables and isinstance(value, Iterable) and not isinstance(value, Set | range):
        return _by_position(list(value))
    if isinstance(value, list | tuple) or (open_objects and isinstance(value, deque)):
        return _by_position(value)
    if open_objects and isinstance(value, SimpleNamespace):
        return _by_name(value, sorted(vars(value)))
    return None


def put_together(branch: Branch, items: list[Any], replaced: Mapping[int, Any]) -> Any:
    """A container like the branch's, with these items. `replaced` is for `attributes.update`."""
    original = branch.original
    if type(original) is list:
        return items
    if type(original) is dict:
        return original | dict(zip(branch.keys, items, strict=True))
    if type(original) is tuple:
        return tuple(items)
    if branch.unflatten:
        return branch.unflatten(items)
    by_key = dict(zip(branch.keys, items, strict=True))
    if isinstance(original, tuple):
        result = getattr(original, "_make", type(original))(items)
    elif isinstance(original, Mapping) and not isinstance(original, dict | UserDict):
        return dict(original) | by_key  # a copy of an unknown kind of mapping might share storage with the original
    else:
        result = copy.copy(original)  # keeps whatever else it has: its key order, a default factory, other attributes
        if getattr(original, "__dict__", None) is original:  # a dict whose items are its attributes
            result.__dict__ = result
        for key, item in by_key.items():
            if branch.closer == ")":
                object.__setattr__(result, key, item)  # also on a frozen dataclass
            else:
                result[key] = item
    attributes.update(result, original, items_of(original, branch.keys), by_key, replaced)
    return result


def items_of(container: Any, keys: Iterable[Any]) -> dict[Any, Any]:
    return {key: getattr(container, key) if is_field(container, key) else container[key] for key in keys}


def is_field(container: Any, key: Any) -> bool:
    return isinstance(key, str) and not isinstance(container, Mapping)


def _by_key(value: Mapping[Any, Any]) -> Branch:
    keys, labels = _sorted_keys(tuple(value.keys()))  # iterating over a TensorDict gives its rows
    return Branch(value, keys, [value[key] for key in keys], "{", labels, "}")


def _by_name(value: Any, names: Sequence[str]) -> Branch:
    children = [getattr(value, name) for name in names]
    return Branch(value, names, children, f"{type(value).__name__}(", tuple(f"{name}=" for name in names), ")")


def _by_position(value: Sequence[Any]) -> Branch:
    opener, closer = "()" if isinstance(value, tuple) else "[]"
    return Branch(value, range(len(value)), list(value), opener, ("",) * len(value), closer)


def as_registered(value: Any, *, in_place: bool = False) -> Branch | None:
    """For a type that is registered with torch's pytree, unless it is better taken as what it derives from."""
    is_standard = isinstance(value, tuple) or type(value).__module__ == "collections"
    if is_standard or not (found := private.flatten_registered(value)):
        return None
    children, names, unflatten = found
    if _is_ordinary(value, children, in_place):
        return None  # its constructor would lose or refuse what was added later, such as a model output's extra key
    if names is None or len(set(names)) != len(children):
        # Mappings are matched by key. But one that makes its items on demand cannot be written through them.
        if isinstance(value, Mapping) and not (in_place and any(item is not value[k] for k, item in value.items())):
            return None
        opener, closer = "[]" if isinstance(value, list) else (f"{type(value).__name__}(", ")")
        return Branch(value, range(len(children)), children, opener, ("",) * len(children), closer, unflatten)

    keys, labels = _sorted_keys(tuple(names))
    by_name = dict(zip(names, children, strict=True))
    if isinstance(value, Mapping) and any(
        by_name.get(key) is not item for key, item in items_of(value, value.keys()).items()
    ):
        return None  # it hides some items in a context, as a TensorDict does with strings and numbers

    def from_sorted(items: list[Any]) -> Any:
        by_key = dict(zip(keys, items, strict=True))
        return unflatten([by_key[name] for name in names])

    if isinstance(value, Mapping):
        return Branch(value, keys, [by_name[key] for key in keys], "{", labels, "}", from_sorted)
    labels = tuple(f"{key}=" for key in keys)
    return Branch(value, keys, [by_name[key] for key in keys], f"{type(value).__name__}(", labels, ")", from_sorted)


def _is_ordinary(value: Any, children: Sequence[Any], in_place: bool) -> bool:
    """Whether it is a dict or dataclass that stores these children itself, and beside them only what a call takes."""
    if isinstance(value, dict | UserDict):
        own = [*value.values()]
    else:
        stored, fields = attributes.of(value), dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        if not (own := [stored[field.name] for field in fields if field.name in stored]):
            return False
    listed = {id(child) for child in children if child is not None}
    others = [item for item in own if id(item) not in listed]
    return listed <= {*map(id, own)} and _holds_only(others, torch.Tensor if in_place else _NUMERIC)


def _holds_only(value: Any, kinds: Any, depth: int = 4) -> bool:
    if depth and isinstance(value, dict | list | tuple):
        return all(
            _holds_only(item, kinds, depth - 1) for item in (value.values() if isinstance(value, dict) else value)
        )
    return value is None or isinstance(value, kinds)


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
