"""Naming a value's leaves, so that values with different keys can be matched, merged and updated.

A leaf's place is its path as text, such as `['state'][0].step`. It is the same in every process.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from .._cache import Cache
from .._values.nest import Nest, Path


class Places(NamedTuple):
    leaves: Mapping[str, int]  # the index of the leaf at each place, in order
    containers: Mapping[str, str]  # what leads to them, such as "a list of 3"
    outline: str


_known: Cache[Places] = Cache()


def take_apart(value: Any) -> Nest:
    """Redistribution opens mappings, lists, tuples and dataclasses. Any other object is a leaf, and is copied whole."""
    return Nest(value, open_objects=False)


def places_of(value: Any, nest: Nest) -> Places:
    key = tuple(nest.structure)
    if found := _known.get(key):
        return found
    leaves, containers = dict[str, int](), dict[str, str]()
    for index, path in enumerate(nest.paths()):
        place, container = "", value
        for step in path:
            containers[place] = _kind(container)
            place += f".{step}" if _is_field(container, step) else f"[{_key_text(step)}]"
            container = _item(container, step)
        leaves[f"{place}#{index}" if place in leaves else place] = index  # different keys may have one repr
    found = Places(leaves, containers, nest.outline("*" * len(leaves)))
    return _known.put(key, found, sum(300 + 3 * len(place) for place in (*leaves, *containers)))


def merged(first: Any, other: Any) -> Any:
    """`first`, with the keys that only `other` has. It may be changed. None, or an empty container, gives way."""
    if isinstance(first, Mapping) and isinstance(other, Mapping):
        for key, item in other.items():
            first = _with_item(first, key, merged(first[key], item) if key in first else item)
        return first
    if first is None or (other is not None and not take_apart(first).leaves):
        return other
    for key in dict.fromkeys(path[0] for path in take_apart(other).paths() if path):
        first = _with_item(first, key, merged(_item(first, key), _item(other, key)))
    return first


def replaced(value: Any, path: Path, leaf: Any) -> Any:
    """`value` with another leaf at `path`. Containers are changed in place, and those that cannot be are replaced."""
    return _with_item(value, path[0], replaced(_item(value, path[0]), path[1:], leaf)) if path else leaf


def _kind(container: Any) -> str:
    if isinstance(container, Mapping):
        return "a dict"
    is_sequence = isinstance(container, list | tuple) and not hasattr(container, "_fields")
    return f"a sequence of {len(container)}" if is_sequence else f"a {type(container).__name__}"


def _key_text(key: Any) -> str:
    # The outline spells equal keys alike, such as 1 and np.int64(1).
    return repr(key) if type(key) in (str, int) else Nest({key: None}).outline([""]).removesuffix(": }")[1:]


def _is_field(container: Any, key: Any) -> bool:
    return isinstance(key, str) and not isinstance(container, Mapping)


def _item(container: Any, key: Any) -> Any:
    return getattr(container, key) if _is_field(container, key) else container[key]


def _with_item(container: Any, key: Any, item: Any) -> Any:
    if (not isinstance(container, Mapping) or key in container) and _item(container, key) is item:
        return container
    if isinstance(container, MutableMapping | list):
        container[key] = item
    elif isinstance(container, Mapping):
        return {**container, key: item}
    elif not isinstance(container, tuple):
        object.__setattr__(container, key, item)  # also on a frozen dataclass
    elif isinstance(key, str):
        return container._replace(**{key: item})  # type: ignore[attr-defined]
    else:
        return type(container)([*container[:key], item, *container[key + 1 :]])
    return container
