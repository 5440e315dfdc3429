"""Naming a value's leaves, so that values with different keys can be matched, merged and updated.

A leaf's place is its path as text, such as `['state'][0].step`. It is the same in every process.
"""

from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from .._cache import Cache
from .._values import attributes, containers
from .._values.containers import Branch, is_field, items_of
from .._values.nest import Nest, Path


class Places(NamedTuple):
    leaves: Mapping[str, int]  # the index of the leaf at each place, in order
    containers: Mapping[str, str]  # what leads to them, such as "a list of 3"
    outline: str


_known: Cache[Places] = Cache()


def take_apart(value: Any, *, is_layout: bool = False) -> Nest:
    """`is_layout` is the source's. Under a layout, namespaces and deques are leaves, and so are copied whole.

    A registered type is never built through its own function, which may refuse a skeleton or a piece.
    """
    return Nest(value, open_objects=not is_layout, open_registered=False)


def skeleton_of(nest: Nest, *, is_layout: bool) -> Any:
    """The value without its tensors."""
    blank: Callable[[], object] = attributes.Placeholder
    if not any(map(_may_have_mirrors, nest.branches())):
        blank = type(None) if is_layout else int  # when values are merged, None means that a rank lacks the leaf
    return nest.rebuild(blank() if isinstance(leaf, torch.Tensor) else leaf for leaf in nest.leaves)


def places_of(value: Any, nest: Nest) -> Places:
    key = tuple(nest.structure)
    if found := _known.get(key):
        return found
    leaves: dict[str, int] = {}
    kinds: dict[str, str] = {}
    for index, path in enumerate(nest.paths()):
        place = ""
        container = value
        for step in path:
            kinds[place] = _kind(container)
            place += f".{step}" if is_field(container, step) else f"[{_key_text(step)}]"
            container = _item(container, step)
        leaves[f"{place}#{index}" if place in leaves else place] = index  # different keys may have one repr
    found = Places(leaves, kinds, nest.outline("*" * len(leaves)))
    return _known.put(key, found, sum(300 + 3 * len(place) for place in (*leaves, *kinds)))


def merged(first: Any, other: Any) -> Any:
    """`first`, with the keys that only `other` has. It may be changed. None, or an empty container, gives way."""
    if isinstance(first, Mapping) and isinstance(other, Mapping):
        for key, item in other.items():
            first = _with_item(first, key, merged(first[key], item) if key in first else item)
        if type(first) is type(other):
            attributes.add_missing(first, other)
        return first
    if first is None or (other is not None and not take_apart(first).leaves):
        return other
    for key in dict.fromkeys(path[0] for path in take_apart(other).paths() if path):
        own = getattr(first, key, None) if is_field(first, key) else first[key]
        first = _with_item(first, key, merged(own, _item(other, key)))
    return first


def replaced(value: Any, path: Path, leaf: Any) -> Any:
    """`value` with another leaf at `path`. Containers are changed in place, and those that cannot be are replaced."""
    if not path:
        return leaf
    key = path[0]
    branch = containers.take_apart(value, False, True, False) if attributes.of(value) else None
    old = items_of(value, branch.keys if branch else [key])
    item = replaced(old[key], path[1:], leaf)
    result = _with_item(value, key, item)
    if result is value and item is not old[key]:
        aliases = {id(old[key]): item} if isinstance(old[key], attributes.DISTINCT) else {}
        attributes.update(value, value, old, old | {key: item}, aliases)
    return result


def _may_have_mirrors(branch: Branch) -> bool:
    """A placeholder needs pickle, as any such container does. A state dict does not."""
    kind = type(branch.original)
    becomes_dict = issubclass(kind, Mapping) and not issubclass(kind, dict | UserDict)
    return kind not in (dict, list, tuple, OrderedDict) and not becomes_dict


def _kind(container: Any) -> str:
    if isinstance(container, Mapping):
        return "a dict"
    is_sequence = isinstance(container, list | tuple | deque) and not hasattr(container, "_fields")
    return f"a sequence of {len(container)}" if is_sequence else f"a {type(container).__name__}"


def _key_text(key: Any) -> str:
    # The outline spells equal keys alike, such as 1 and np.int64(1).
    return repr(key) if type(key) in (str, int) else Nest({key: None}).outline([""]).removesuffix(": }")[1:]


def _item(container: Any, key: Any) -> Any:
    return getattr(container, key) if is_field(container, key) else container[key]


def _with_item(container: Any, key: Any, item: Any) -> Any:
    has_key = key in container if isinstance(container, Mapping) else isinstance(key, int) or hasattr(container, key)
    if has_key and _item(container, key) is item:
        return container
    if isinstance(container, MutableMapping | list | deque):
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
