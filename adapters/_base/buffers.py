"""Treating several dense tensors, of any shapes and dtypes, as one sequence of bytes."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from .backend import CPU

Parts: TypeAlias = Sequence[torch.Tensor]

NOTHING = torch.empty(0, dtype=torch.uint8, device=CPU)

# Slicing the address space takes a twentieth of the time of making a flat view of a tensor and copying that.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

# Longer copies go through torch, which releases the GIL.
_LONGEST_SLICE = 1 << 20

_HUGE = 4 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = ctypes.CDLL(None)


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, on huge pages if it is large, as NumPy's arrays are. Page faults can outlast a transfer."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= _HUGE and tensor.is_cpu and _HUGE_PAGES is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _HUGE_PAGES
        )
    return tensor


def length(parts: Parts) -> int:
    total = 0
    for part in parts:
        total += part.nbytes
    return total


def flat(part: torch.Tensor) -> torch.Tensor:
    # Not view(-1), which leaves a single element its old stride, and so unfit to be seen as bytes.
    return part if part.stride() == (1,) else part.as_strided((part.numel(),), (1,))


def raw(part: torch.Tensor) -> torch.Tensor:
    """Its bytes. Autograd does not see writes to them."""
    return flat(part) if part.dtype is torch.uint8 else flat(part.data).view(torch.uint8)


def memories(parts: Parts) -> list[memoryview]:
    """The bytes of CPU tensors. These do not keep them alive, so use them at once."""
    return [_MEMORY[(start := part.data_ptr()) : start + part.nbytes] for part in parts]


def cut(parts: Parts, size: int) -> Iterator[list[torch.Tensor]]:
    """The sequence in chunks of `size` bytes, the last one shorter."""
    chunk: list[torch.Tensor] = []
    room = size
    for part in parts:
        left = part.nbytes
        while left > room:
            part = raw(part)
            yield [*chunk, part[:room]] if room else chunk
            chunk, part, left, room = [], part[room:], left - room, size
        if left:
            chunk.append(part)
            room -= left
    if chunk:
        yield chunk


def window(parts: Parts, device: torch.device, scratch: Scratch | None = None) -> torch.Tensor:
    """Bytes on `device` to stand for the sequence: its own if they can, else blank ones."""
    if len(parts) == 1 and parts[0].device == device:
        return raw(parts[0])
    if scratch:
        return scratch.take(length(parts))
    return blank([length(parts)], torch.uint8, device) if parts or device != CPU else NOTHING


class Scratch:
    """Blank bytes that serve one chunk after another. Allocating each anew lets the heap grow by several."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes = NOTHING

    def take(self, size: int) -> torch.Tensor:
        if self._bytes is NOTHING or len(self._bytes) < size:
            self._bytes = blank([size], torch.uint8, self._device)
        return self._bytes[:size]


def packed(parts: Parts, device: torch.device) -> torch.Tensor:
    """A `window` that holds the sequence's bytes."""
    whole = window(parts, device)
    pack(parts, whole)
    return whole


def pack(parts: Parts, whole: torch.Tensor) -> None:
    """Copy the sequence into `whole`, which is as long."""
    _copy(parts, whole, is_packing=True)


def unpack(whole: torch.Tensor, parts: Parts) -> None:
    """Copy `whole` into the sequence, which is as long."""
    _copy(parts, whole, is_packing=False)


def _copy(parts: Parts, whole: torch.Tensor, *, is_packing: bool) -> None:
    """Nothing moves where the two are the same memory."""
    if length(parts) != whole.nbytes:
        raise ValueError(f"{whole.nbytes} bytes do not match {length(parts)}")
    origin, on_host, offset = whole.data_ptr(), whole.is_cpu, 0
    for part in parts:
        here, there, size = part.data_ptr(), origin + offset, part.nbytes
        if here == there:
            pass
        elif on_host and size <= _LONGEST_SLICE and part.is_cpu:
            sink, source = (there, here) if is_packing else (here, there)
            _MEMORY[sink : sink + size] = _MEMORY[source : source + size]
        else:
            place = raw(whole)[offset : offset + size]
            place.copy_(raw(part)) if is_packing else raw(part).copy_(place)
        offset += size


def fill(parts: Parts, data: memoryview) -> None:
    """Overwrite CPU tensors from the start of `data`. Raises `ValueError` if that is too short."""
    offset = 0
    for part in parts:
        start, size = part.data_ptr(), part.nbytes
        _MEMORY[start : start + size] = data[offset : offset + size]
        offset += size


def from_bytes(data: bytearray | memoryview) -> torch.Tensor:
    """A view, not a copy."""
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else NOTHING
