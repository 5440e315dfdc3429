"""One large or small tensor, beside the backend's own call."""

from collections.abc import Iterator

import torch

import rankgroup as rg

from . import bare
from .measuring import KIB, MIB, Row, race, show_size

SIZES = [4, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]
OWN = "the backend's own"


def all_reduce() -> Iterator[Row]:
    theirs = bare.calls().all_reduce_
    for size in SIZES:
        x = torch.zeros(size // 4)
        yield from race(
            f"`all_reduce_`, {show_size(size)}", lambda x=x: rg.all_reduce_(x), {OWN: lambda x=x: theirs(x)}
        )


def others() -> Iterator[Row]:
    theirs, x = bare.calls(), torch.zeros(16 * MIB // 4)
    parts = x.chunk(rg.world_size())
    for name, ours, rival in [
        ("broadcast_", lambda: rg.broadcast_(x), lambda: theirs.broadcast_(x)),
        (
            "broadcast",
            lambda: rg.broadcast(x),
            lambda: theirs.broadcast_(torch.empty_like(x) if rg.rank() else x.clone()),
        ),
        ("all_gather", lambda: rg.all_gather(parts[0]), lambda: theirs.all_gather(parts[0])),
        ("all_gather(dim=0)", lambda: rg.all_gather(parts[0], dim=0), lambda: theirs.all_gather(parts[0])),
        ("reduce_scatter", lambda: rg.reduce_scatter(x), lambda: theirs.reduce_scatter(x)),
        ("all_to_all", lambda: rg.all_to_all(parts), lambda: theirs.all_to_all(x)),
    ]:
        yield from race(f"`{name}`, 16 MiB", ours, {OWN: rival})
