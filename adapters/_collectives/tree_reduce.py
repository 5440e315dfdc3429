"""Reducing a few bytes from every member of a large group, at a cost that grows with the logarithm of its size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .._transport import buffers
from .._transport.interface import EMPTY
from .channel import Channel


def all_reduce(channel: Channel, partial: torch.Tensor, merge: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Reduce `partial` up a tree and broadcast the result. `merge` reduces the rows that it is given into the first."""
    nothing, stride = EMPTY, 1
    while stride < channel.size:
        sends, receives = [nothing] * channel.size, [nothing] * channel.size
        family = range(channel.position - channel.position % (stride * channel.limits.branches), channel.size, stride)[
            : channel.limits.branches
        ]
        rows = {child: torch.empty_like(partial) for child in family[1:]} if channel.position == family[0] else {}
        for child, row in rows.items():
            receives[child] = buffers.as_bytes(row)
        if channel.position in family[1:]:
            sends[family[0]] = buffers.as_bytes(partial)
        channel.all_to_all(sends, receives)
        if rows:
            merge([partial, *rows.values()])
        stride *= channel.limits.branches
    channel.broadcast([partial], 0)


def merge_texts(channel: Channel, text: bytes, longest: int, merge: Callable[[Sequence[bytes]], bytes]) -> bytes:
    """The same for texts of at most `longest` bytes. They are padded with spaces, so must not end in one."""
    padded = bytearray(text.ljust(longest))

    def merge_rows(rows: Sequence[torch.Tensor]) -> None:
        memoryview(padded)[:] = merge([bytes(buffers.memory_of(row)).rstrip() for row in rows]).ljust(longest)

    all_reduce(channel, buffers.from_bytes(padded), merge_rows)
    return bytes(padded).rstrip()
