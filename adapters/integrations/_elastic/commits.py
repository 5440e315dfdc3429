"""Copying the program's state to host memory, and loading such a copy in another world.

Every rank holds all that is not a DTensor. Of a DTensor it holds its own piece, and that of one other rank.
"""

import copy
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._api.collectives import all_to_all, broadcast
from ..._collectives.tensors import DTYPE_NAMES, DTYPES
from ..._redistribute.pieces import view_of
from ..._redistribute.reassembly import Holdings, Piece, PieceLostError, PieceReader, Reassembly
from ..._redistribute.tiling import Box
from ..._transport.interface import CPU
from ..._values.nest import Nest, Path
from ...torch.dtensor import is_dtensor
from .runner import StateLostError, UnfitError
from .world import World


class Copy(NamedTuple):
    """Of one thing that the program keeps. Leaves are known by their positions in its `Nest`."""

    value: Any  # with None for each DTensor
    on_device: list[int]
    sharded: dict[int, tuple[str, list[int], list[int | None]]]  # the dtype, the shape, and the dim that each axis cuts


@dataclass
class Commit:
    id: tuple[int, int]  # it is larger for a later one
    step: int
    copies: dict[str, Copy] = field(default_factory=dict)
    pieces: dict[tuple[str, int], list[Piece]] = field(default_factory=dict)  # by name and leaf

    def take(self, kept: Mapping[str, Any], rank: int) -> int:
        """Returns a checksum of the structure, which must be the same on all ranks."""
        reader, copied, outline = PieceReader(rank), dict[Hashable, tuple[torch.Tensor, torch.Tensor]](), list[object]()

        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            """Tied weights are copied once. The original is kept, or a later temporary could get its address."""
            key = view_of(tensor) if tensor.layout is torch.strided and tensor.numel() else id(tensor)
            if key not in copied:
                copied[key] = tensor, tensor.detach().to(CPU, copy=True)
            return copied[key][1]

        for name in sorted(kept):
            nest = Nest(state_of(kept[name]))
            leaves, on_device, sharded = [], [], {}
            for index, leaf in enumerate(nest.leaves):
                if not isinstance(leaf, torch.Tensor):
                    leaves.append(copy.deepcopy(leaf))
                    continue
                outline.append((name, leaf.dtype, leaf.shape))
                if is_dtensor(leaf):
                    leaves.append(None)
                    sharded[index] = _describe(leaf)
                    if piece := reader.piece_of(leaf):
                        self.pieces[name, index] = [Piece(piece.box, on_host(piece.tensor))]
                else:
                    leaves.append(on_host(leaf))
                    on_device += [] if leaf.is_cpu else [index]
            self.copies[name] = Copy(nest.rebuild(leaves), on_device, sharded)
        return zlib.crc32(repr((sorted(kept), outline)).encode(errors="replace"))

    def share_pieces(self, rank: int, hosts: Sequence[str]) -> None:
        """Each rank passes its pieces to another, on another host as far as the hosts' sizes allow."""
        if len(hosts) == 1 or not any(each.sharded for each in self.copies.values()):
            return
        by_host = sorted(range(len(hosts)), key=hosts.__getitem__)
        shift, own = max(Counter(hosts).values()) % len(hosts) or 1, by_host.index(rank)
        sent: list[Any] = [None] * len(hosts)
        sent[by_host[(own + shift) % len(hosts)]] = [[*key, *piece] for key, (piece,) in self.pieces.items()]
        for name, index, box, tensor in all_to_all(sent)[by_host[own - shift]]:
            self.pieces.setdefault((name, index), []).append(Piece(_as_box(box), tensor))


def state_of(kept: Any) -> Any:
    return kept if isinstance(kept, torch.Tensor) else kept.state_dict()


def load(world: World, commit: Commit | None, root: int, kept: Mapping[str, Any]) -> None:
    """Load the commit that `root` holds into all ranks' objects. A newcomer holds none."""
    own = {name: [*commit.copies[name]] for name in kept} if commit and world.job.rank == root else None
    copies = {name: Copy(*each) for name, each in broadcast(own, root).items()}  # new memory, which may be kept
    if copies.keys() != kept.keys():
        raise UnfitError(f"keep has got {', '.join(sorted(kept))}, and on rank {root} {', '.join(sorted(copies))}")
    nests = {name: Nest(copies[name].value) for name in sorted(kept)}
    present = {name: _leaves_by_path(state_of(each)) for name, each in kept.items()}
    targets: dict[tuple[str, int], Any] = {}
    for name, nest in nests.items():
        for index, (path, leaf) in enumerate(zip(nest.paths(), nest.leaves, strict=True)):
            described, found = copies[name].sharded.get(index), present[name].get(path)
            like = _parameter_at(kept[name], path) if found is None else found
            if described:
                nest.leaves[index] = targets[name, index] = _target_for(described, found, like, name, path)
            elif isinstance(leaf, torch.Tensor):
                _check_shape(found, leaf.shape, name, path, is_sharded=False)
                nest.leaves[index] = leaf.to(world.job.device) if index in copies[name].on_device else leaf
    if targets:
        _fill(world, commit.pieces if commit else {}, targets, nests)
    with torch.no_grad():
        for name, nest in nests.items():
            value = nest.rebuild(nest.leaves)
            kept[name].copy_(value) if isinstance(kept[name], torch.Tensor) else kept[name].load_state_dict(value)
            for parameter in _parameters_of(kept[name]):  # one from outside the function has the failed step's
                parameter.grad = None


def _fill(
    world: World,
    pieces: Mapping[tuple[str, int], list[Piece]],
    targets: Mapping[tuple[str, int], Any],
    nests: Mapping[str, Nest],
) -> None:
    wanted = [*map(PieceReader(world.job.rank).piece_of, targets.values())]
    held = [pieces.get(key, []) for key in targets]
    own = [[[piece.box for piece in each], target and target.box] for each, target in zip(held, wanted, strict=True)]
    everyones = [
        [Holdings([*map(_as_box, boxes)], None if box is None else _as_box(box)) for boxes, box in row]
        for row in world.gather("keep", own)
    ]
    try:
        operation = Reassembly([(each.dtype, tuple(each.shape)) for each in targets.values()], everyones, held, wanted)
    except PieceLostError as error:
        name, index = [*targets][error.args[0]]
        raise StateLostError(
            f"keep: every rank that held a shard of {name}{nests[name].place(index).removeprefix('value')} is lost, "
            "so the last commit cannot be loaded. Start again from a checkpoint."
        ) from None
    world.run("redistribute", operation)


def _describe(dtensor: Any) -> tuple[str, list[int], list[int | None]]:
    return DTYPE_NAMES[dtensor.dtype], [*dtensor.shape], [getattr(each, "dim", None) for each in dtensor.placements]


def _target_for(described: Sequence[Any], found: Any, like: Any, name: str, path: Path) -> Any:
    """The DTensor that gets a saved one's values. A new optimizer has none yet, so its parameter gives the mesh."""
    dtype, shape, dims = described
    _check_shape(found, shape, name, path, is_sharded=True)
    if not is_dtensor(like):
        raise UnfitError(f"keep: the commit has a DTensor at {name}{[*path]}, and this rank has none to put it in")
    if [*like.shape] == [*shape]:
        is_ready = like is found and like.dtype == DTYPES[dtype]
        return like if is_ready else torch.empty_like(like.detach(), dtype=DTYPES[dtype])
    module: Any = sys.modules["torch.distributed.tensor"]
    placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in dims]
    return module.empty(shape, dtype=DTYPES[dtype], device_mesh=like.device_mesh, placements=placements)


def _check_shape(found: Any, shape: Sequence[int], name: str, path: Path, *, is_sharded: bool) -> None:
    """Only of parameters and plain tensors. Another object's state may grow, and `load_state_dict` knows best."""
    if isinstance(found, torch.Tensor) and (is_sharded or not path) and [*found.shape] != [*shape]:
        place = f"{name}{[*path] if path else ''}"
        raise UnfitError(f"keep: {place} has the shape {[*found.shape]} here, and {[*shape]} in the commit")


def _parameter_at(kept: Any, path: Path) -> Any:
    """The parameter that an optimizer's state at that path belongs to."""
    parameters = _parameters_of(kept) if hasattr(kept, "param_groups") and path[:1] == ("state",) else []
    return parameters[path[1]] if len(path) > 1 and path[1] in range(len(parameters)) else None


def _parameters_of(kept: Any) -> list[torch.Tensor]:
    if isinstance(kept, torch.Tensor | torch.nn.Module):
        return [kept] if isinstance(kept, torch.Tensor) else [*kept.parameters()]
    return [each for group in getattr(kept, "param_groups", ()) for each in group["params"]]


def _leaves_by_path(value: Any) -> dict[Path, Any]:
    nest = Nest(value)
    return dict(zip(nest.paths(), nest.leaves, strict=True))


def _as_box(bounds: Sequence[Sequence[int]]) -> Box:
    return tuple((start, stop) for start, stop in bounds)
