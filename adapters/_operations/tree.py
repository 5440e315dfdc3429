"""Combining a few bytes from every member of a large group, at a cost that grows with the logarithm of its size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .._base import buffers
from . import limits
from .link import Link


def combine(link: Link, partial: torch.Tensor, merge: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Leave in `partial`, on every member, the merger of all. `merge` folds its rows into the first."""
    nothing, stride = buffers.window((), partial.device), 1
    while stride < link.size:
        sends, receives = [nothing] * link.size, [nothing] * link.size
        family = range(link.me - link.me % (stride * limits.BRANCHES), link.size, stride)[: limits.BRANCHES]
        rows = {child: torch.empty_like(partial) for child in family[1:]} if link.me == family[0] else {}
        for child, row in rows.items():
            receives[child] = buffers.raw(row)
        if link.me in family[1:]:
            sends[family[0]] = buffers.raw(partial)
        link.all_to_all(sends, receives)
        if rows:
            merge([partial, *rows.values()])
        stride *= limits.BRANCHES
    link.stream_broadcast([partial], 0, on_device=not partial.is_cpu)


def merge_texts(link: Link, text: bytes, longest: int, merge: Callable[[Sequence[bytes]], bytes]) -> bytes:
    """For texts that end in no space."""
    padded = bytearray(text.ljust(longest))

    def merge_rows(rows: Sequence[torch.Tensor]) -> None:
        memoryview(padded)[:] = merge([bytes(row).rstrip() for row in buffers.memories(rows)]).ljust(longest)

    combine(link, buffers.from_bytes(padded), merge_rows)
    return bytes(padded).rstrip()
