"""Two hosts with two ranks each: within each host first, beside the flat route. It needs root, for the namespaces."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

import rankgroup as rg
from tests.internals import communicator_of

from .measuring import KIB, MIB, Action, Row, race, show_size

SIZES = [256 * KIB, MIB, 16 * MIB]


def rows() -> Iterator[Row]:
    connection, size = communicator_of(range(rg.world_size())).connection, rg.world_size()

    def flat(action: Action) -> None:
        with mock.patch.object(connection, "shared_memory", None):
            action()

    for name, make in [
        ("all_reduce_", lambda x: partial(rg.all_reduce_, x)),
        ("reduce_scatter", lambda x: partial(rg.reduce_scatter, x)),
        ("broadcast_", lambda x: partial(rg.broadcast_, x)),
        ("all_gather", lambda x: partial(rg.all_gather, x.chunk(size)[0])),
    ]:
        for nbytes in SIZES:
            action = make(torch.zeros(max(nbytes // 4, size)))
            yield from race(f"`{name}`, {show_size(nbytes)}", action, {"the flat route": partial(flat, action)})
