"""Treating several flat tensors of one dtype as a single sequence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from .backend import CPU

NOTHING = torch.empty(0, dtype=torch.uint8, device=CPU)


def length(parts: Sequence[torch.Tensor]) -> int:
    return sum([part.numel() for part in parts])


def cut(parts: Sequence[torch.Tensor], size: int) -> Iterator[list[torch.Tensor]]:
    """The sequence in chunks of `size` elements, the last one shorter. Each is a list of views."""
    chunk: list[torch.Tensor] = []
    room = size
    for part in parts:
        while part.numel() >= room:
            yield [*chunk, part[:room]]
            chunk, part, room = [], part[room:], size
        if part.numel():
            chunk.append(part)
            room -= part.numel()
    if chunk:
        yield chunk


def window(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """One tensor on `device` to stand for the sequence: the sequence itself if it can, else a blank."""
    if not parts:
        return NOTHING.to(device)
    if len(parts) == 1 and parts[0].device == device:
        return parts[0]
    return torch.empty(length(parts), dtype=parts[0].dtype, device=device)


def packed(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """A `window` that holds the sequence's elements."""
    whole = window(parts, device)
    pack(parts, whole)
    return whole


def pack(parts: Sequence[torch.Tensor], whole: torch.Tensor) -> None:
    """Copy the sequence into `whole`."""
    if len(parts) > 1 and _all_on_host(parts, whole):
        torch.cat(list(parts), out=whole)
    else:
        for part, place in _paired(parts, whole):
            place.copy_(part)


def unpack(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
    """Copy `whole` into the sequence."""
    if len(parts) > 1 and _all_on_host(parts, whole):
        torch.split_with_sizes_copy(whole, [part.numel() for part in parts], out=list(parts))
    else:
        for part, place in _paired(parts, whole):
            part.copy_(place)


def from_bytes(data: bytearray | memoryview) -> torch.Tensor:
    """A view, not a copy."""
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else NOTHING


def _all_on_host(parts: Sequence[torch.Tensor], whole: torch.Tensor) -> bool:
    return whole.is_cpu and all(part.is_cpu for part in parts)


def _paired(parts: Sequence[torch.Tensor], whole: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each part with its place in `whole`, unless they are the same memory."""
    if len(parts) == 1:
        return [] if parts[0].data_ptr() == whole.data_ptr() else [(parts[0], whole)]
    return list(zip(parts, whole.split_with_sizes([part.numel() for part in parts]), strict=True))
