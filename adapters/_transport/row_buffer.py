"""Scratch rows for small reductions. Making and destroying tensors would take longer than the arithmetic on them."""

from __future__ import annotations

import torch

CAPACITY = 64 << 10

_MAX_SHAPES = 32

Rows = tuple[list[memoryview], list[torch.Tensor]]
"""Each row as bytes, and as a flat tensor."""


class RowBuffer(dict[tuple[torch.dtype, int, int], Rows]):
    """`self[dtype, bytes per row, number of rows]` gives views of one buffer, which all shapes share."""

    _memory = memoryview(b"")

    def __missing__(self, key: tuple[torch.dtype, int, int]) -> Rows:
        dtype, size, count = key
        if len(self) >= _MAX_SHAPES:
            self.clear()
        self._memory = self._memory or memoryview(bytearray(CAPACITY))
        memories = [self._memory[start : start + size] for start in range(0, size * count, size)]
        with torch.inference_mode(False):  # or a later call outside that mode could not write to them
            self[key] = memories, [torch.frombuffer(memory, dtype=dtype) for memory in memories]
        return self[key]
