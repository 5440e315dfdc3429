"""What this rank holds on one side of a redistribution: its source value, or its `out`."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from .._collectives import tensors
from .._signals import reraise_if_from_handler
from .._values import attributes
from .._values.containers import as_registered
from .._values.nest import Nest, Path
from .._values.placements import Grid, Partial, Placements, Replicate, show
from ..torch.dtensor import is_dtensor
from . import dtensors
from .metadata import NONE, OTHER, Piece, at, describe_value
from .places import places_of, take_apart
from .tiling import Sharding


class Side(NamedTuple):
    """`src` or `dst`. A function's placements are checked as it returns them."""

    grid: Grid
    placements: (
        Placements | Callable[[Path, int], Placements] | None
    )  # None for a plain group, whose tensors describe themselves

    @property
    def is_layout(self) -> bool:
        return self.placements is not None

    @property
    def layout(self) -> Grid | None:
        return None if self.placements is None else self.grid

    def place(self, path: Path, ndim: int) -> Placements:
        if not callable(self.placements):
            return self.placements or ()
        return self.placements(path, ndim) if ndim else (Replicate(),) * len(self.grid.shape)

    def __str__(self) -> str:
        if self.placements is None:
            return str(list(self.grid.ranks))
        return f"{self.grid.nested()} as {'a function says' if callable(self.placements) else show(self.placements)}"


class Pieces:
    """A value's local `tensors`, by place, and the `metadata` that describes the value to the other ranks."""

    def __init__(self, value: Any, side: Side, src: Side, me: int, *, is_out: bool, may_track: bool) -> None:
        self.nest = take_apart(value, is_layout=src.is_layout)
        _check_containers(self.nest, is_out)
        self.places = places_of(value, self.nest)
        self.tensors: dict[str, torch.Tensor] = {}
        self._side = side
        self._me = me
        self._is_out = is_out
        self._may_track = may_track
        self._shardings: dict[Hashable, Sharding] = {}  # the DTensors share few meshes, and a mesh is slow to read
        self._first_places: dict[Hashable, str] = {}
        paths = self.nest.paths() if callable(side.placements) else [()] * len(self.nest.leaves)
        described: list[Piece | str] = []
        for place, path, leaf in zip(self.places.leaves, paths, self.nest.leaves, strict=True):
            try:
                described.append(self._describe(place, path, leaf))
            except (TypeError, ValueError) as error:
                reraise_if_from_handler(error)
                if place and type(error) in (TypeError, ValueError):
                    error.args = (f"{error}{at('out' if is_out else 'value', place)}",)
                raise
        self.metadata = describe_value(self.places, described)

    def _describe(self, place: str, path: Path, leaf: Any) -> Piece | str:
        if not isinstance(leaf, torch.Tensor):
            return NONE if leaf is None else OTHER
        is_tracked = self._may_track and tensors.is_tracked(leaf)
        local = dtensors.local_tensor(leaf, is_tracked=is_tracked)
        grid = None
        placements = self._side.place(path, leaf.ndim)
        if is_dtensor(leaf):
            own = self._sharding_of(leaf)
            layout = (self._side.grid, placements) if self._side.is_layout else None
            expected = dtensors.local_shape(own, layout, leaf.shape, local.shape, self._me)
            if local.shape != expected:
                local = local.view(expected)
            if not layout:
                grid, placements = own
        if self._is_out:
            _check_writable(local, placements)
        self.tensors[place] = local
        # A state dict has a new tensor object for each key, so what matters to a writer is the memory.
        identity = view_of(local) if self._is_out and local.numel() else id(leaf)
        first = self._first_places.setdefault(identity, place)
        kind, dtype, _ = tensors.spec(local)
        shape = tuple(leaf.shape if grid else local.shape)
        return Piece(kind, dtype, shape, is_tracked, grid, placements, None if first == place else first)

    def _sharding_of(self, tensor: Any) -> Sharding:
        if (key := (id(tensor.device_mesh), tensor.placements)) not in self._shardings:
            self._shardings[key] = dtensors.sharding_of(tensor)
        return self._shardings[key]


def view_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements in the same memory."""
    return tensor.data_ptr(), tensors.spec(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def refuse_partial(placements: Placements) -> Placements:
    if Partial() in placements:
        raise ValueError("Partial describes a source or a gradient; a destination takes Shard or Replicate")
    return placements


def _check_containers(nest: Nest, is_out: bool) -> None:
    if is_out and nest.is_leaf and not isinstance(nest.leaves[0], torch.Tensor):
        raise TypeError(
            f"out is a {type(nest.leaves[0]).__name__}, which cannot be written into; "
            "pass a tensor or a container of them, such as a module's .state_dict()"
        )
    for branch in nest.branches():
        container = branch.original
        if dataclasses.is_dataclass(container) and as_registered(container):
            is_stored = attributes.of(container).keys() >= {*branch.keys}
        else:
            may_make_items = is_out and isinstance(container, Mapping) and type(container) not in (dict, OrderedDict)
            is_stored = not may_make_items or all(_is_stored(container, key) for key in branch.keys)
        if not is_stored:
            raise TypeError(
                f"a {type(container).__name__} does not store its tensors as its own items, so the result cannot be "
                "put into one; pass a dict of them"
            )


def _is_stored(mapping: Mapping[Any, Any], key: Any) -> bool:
    """Not so in a lazy stack of TensorDicts, which makes a new tensor each time."""
    first, second = mapping[key], mapping[key]
    return first is second or not isinstance(first, torch.Tensor) or view_of(first) == view_of(second)


def _check_writable(tensor: torch.Tensor, placements: Placements) -> None:
    refuse_partial(placements)
    if not tensor.is_contiguous() and any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError("an expanded tensor cannot be written to, since its elements share memory; pass a .clone()")
