"""Writing a redistribution's result into the tensors of `out`, which may share memory with its source."""

from __future__ import annotations

from contextlib import nullcontext

import torch

from .._collectives.channel import Channel
from .._transport.buffers import Parts
from .pieces import view_of
from .schedule import Route
from .shard_transfer import fill_shards
from .transfers import transfers


def write_shards(channel: Channel, routes: tuple[Route, ...], pieces: Parts, out: Parts) -> None:
    """Like `fill_shards`, but it first copies the pieces that it would overwrite before they are sent."""
    me = channel.call.group.ranks[channel.position]
    overwritten = {
        _memory(target)
        for route, piece, target in zip(routes, pieces, out, strict=True)
        if me in route.target.held and target.numel() and not _stays(route, piece, target, me)
    }
    pieces = [
        piece.clone() if me in route.source.held and _memory(piece) in overwritten else piece
        for route, piece in zip(routes, pieces, strict=True)
    ]
    # Inference tensors can be written only in inference mode, which a worker thread does not inherit.
    with torch.inference_mode() if any(map(torch.Tensor.is_inference, out)) else nullcontext():
        fill_shards(channel, routes, pieces, out)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _stays(route: Route, piece: torch.Tensor, target: torch.Tensor, me: int) -> bool:
    """Whether the target is the piece itself, and gets the elements that it already has."""
    return (
        route.source.held.get(me) == route.target.held[me]
        and view_of(piece) == view_of(target)
        and all(each.senders == (me,) for each in transfers(route.source, route.target) if each.receiver == me)
    )
