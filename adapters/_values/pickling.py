"""A value that holds other objects as one pickle, so that what is shared within it stays shared.

Tensors and arrays are left out, to travel as buffers. So are the dataclasses and named tuples that a function has
defined, for which the receiver has its own. A call of `left_out` stands in for each.
"""

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch

from .._signals import reraise_if_from_handler
from . import attributes
from .containers import Branch, items_of
from .nest import Nest, leaves_of

_SPECIAL = (torch.Tensor, np.ndarray, type)


def left_out(reference: int | str) -> NoReturn:
    """Only its name is used: `load` puts its own function in its place."""
    raise pickle.UnpicklingError("only rankgroup can read this pickle")


def dump(value: Any, buffer_of: Callable[[Any], int | None], open_objects: bool) -> tuple[bytes, dict[str, type]]:
    """The pickle, and the local classes in it. `buffer_of` gives a tensor's or array's index, or None to pickle it."""
    file = io.BytesIO()
    pickler = _Pickler(file, buffer_of, lambda: _bare_parameters(value, open_objects))
    pickler.dump(value)
    return file.getvalue(), pickler.local_classes


def load(pickled: bytes | bytearray, buffer_at: Callable[[int], Any], local_classes: Mapping[str, type]) -> Any:
    """`buffer_at` gives the tensor or array for an index."""

    def resolve(reference: int | str) -> Any:
        if isinstance(reference, int):
            return buffer_at(reference)
        if reference not in local_classes:
            raise TypeError(
                f"a member sent a {reference}, which this rank cannot find; define that class at module level"
            )
        return local_classes[reference]

    return _Unpickler(io.BytesIO(pickled), resolve).load()


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, buffer_of: Callable[[Any], int | None], find_bare: Callable[[], set[int]]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._buffer_of = buffer_of
        self._find_bare = find_bare
        self._bare: set[int] | None = None
        self.local_classes: dict[str, type] = {}
        self.parameters: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        """Unlike `persistent_id`, it is called neither for numbers, strings and containers, nor twice for an object."""
        if not isinstance(obj, _SPECIAL):
            return NotImplemented
        if isinstance(obj, type):
            if not (name := _local_class_name(obj)):
                return NotImplemented
            self.local_classes[name] = obj
            return left_out, (name,)
        if isinstance(obj, torch.nn.Parameter):
            self._bare = self._find_bare() if self._bare is None else self._bare
            if id(obj) not in self._bare:
                self.parameters.add(id(obj))
                return NotImplemented  # it pickles itself around a plain tensor
        index = self._buffer_of(obj)
        return NotImplemented if index is None else (left_out, (index,))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[int | str], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        return self._resolve if (module, name) == (__name__, left_out.__name__) else super().find_class(module, name)


def _bare_parameters(value: Any, open_objects: bool) -> set[int]:
    """The ids of the Parameters that only containers hold. They arrive as tensors, through which gradients flow back.

    One that a module or an optimizer holds too must stay a Parameter.
    """
    try:
        nest = Nest(value, open_objects=open_objects)
    except TypeError as error:  # it is nested too deeply to search
        reraise_if_from_handler(error)
        return set()
    bare = {id(leaf) for leaf in nest.leaves if isinstance(leaf, torch.nn.Parameter)}
    if not bare:
        return bare
    held = [*nest.leaves, *chain.from_iterable(map(_beside_items, nest.branches()))]
    search = _Pickler(io.BytesIO(), lambda leaf: None if getattr(leaf, "dtype", None) == np.object_ else 0, set)
    search.dump([each for each in held if not isinstance(each, torch.Tensor | bytes | str)])
    return bare - search.parameters


def _beside_items(branch: Branch) -> list[Any]:
    """What a container holds in other attributes, such as an optimizer that a dataclass has made for its field."""
    container = branch.original
    if isinstance(container, torch.nn.Module):
        return [container]
    if not (stored := attributes.of(container)):
        return []
    items = {*map(id, items_of(container, branch.keys).values())} if not branch.unflatten else ()
    return [leaf for held in stored.values() if id(held) not in items for leaf in leaves_of(held)]


def _local_class_name(candidate: type) -> str | None:
    """For a dataclass or named tuple that pickle cannot find, because a function defined it."""
    if not (dataclasses.is_dataclass(candidate) or hasattr(candidate, "_make")):
        return None
    found: Any = sys.modules.get(candidate.__module__)
    for name in candidate.__qualname__.split("."):
        found = getattr(found, name, None)
    return None if found is candidate else f"{candidate.__module__}.{candidate.__qualname__}"
