"""From a header that `encoding` wrote to empty buffers, and from the filled buffers to the value."""

from __future__ import annotations

import io
import json
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._base.backend import CPU
from . import arrays, tensors
from .nest import MAX_DEPTH
from .parcel import Body

_NUMPY_KINDS = ("array", "scalar", "bytes")


class Arrival:
    """Fill `body`, then call `value`. Each leaf owns its memory, so none keeps another alive."""

    def __init__(self, head: bytes) -> None:
        self.body = Body.of()
        self._tree, specs = json.loads(head)
        self._buffers = [self._allocate(*spec) for spec in specs]

    def value(self, *, allow_pickle: bool, records: Mapping[str, type]) -> Any:
        """`records` are the classes to use where the sender's were defined inside a function."""
        self._allow_pickle = allow_pickle
        self._records = records
        return self._build(self._tree, 0)

    def _allocate(self, kind: str, dtype: str, shape: list[int]) -> tuple[str, Any]:
        if kind in _NUMPY_KINDS:
            array = np.empty(shape, arrays.dtype_from_text(dtype))
            self.body.host.append(arrays.raw(array))
            return kind, array
        tensor = torch.empty(shape, dtype=tensors.DTYPES[dtype], device=_own_device(kind))
        (self.body.host if kind == "cpu" else self.body.device).append(tensors.raw(tensors.flat(tensor)))
        return kind, tensor

    def _leaf(self, index: int) -> Any:
        kind, buffer = self._buffers[index]
        return buffer[()] if kind == "scalar" else buffer

    def _build(self, node: Any, depth: int) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["buffer", int(index)]:
                return self._leaf(index)
            case ["list" | "tuple" | "dict" | "OrderedDict" as tag, *children] if depth < MAX_DEPTH:
                return _container(tag, [self._build(child, depth + 1) for child in children])
            case ["str", int(index)]:
                return self._leaf(index).tobytes().decode(errors="surrogatepass")
            case ["bytes", int(index)]:
                return self._leaf(index).tobytes()
            case ["bytearray", int(index)]:
                return bytearray(self._leaf(index).data)
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["numpy", text]:
                text = self._build(text, MAX_DEPTH)
                return np.str_(text) if isinstance(text, str) else np.bytes_(text)
            case ["pickle", int(index)]:
                return self._unpickle(index)
        raise ValueError("a received header is malformed")

    def _unpickle(self, index: int) -> Any:
        if not self._allow_pickle:
            raise TypeError("a member sent a pickled object, and allow_pickle is False on this rank")
        return _Unpickler(io.BytesIO(self._leaf(index).data), self._resolve).load()

    def _resolve(self, reference: int | str) -> Any:
        if isinstance(reference, int):
            return self._leaf(reference)
        if reference not in self._records:
            raise TypeError(
                f"a member sent a {reference}, which this rank cannot find; define that class at module level"
            )
        return self._records[reference]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(pid)


def _container(tag: str, items: list[Any]) -> Any:
    if tag in ("list", "tuple"):
        return items if tag == "list" else tuple(items)
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    ordered = OrderedDict(zip(items[:-1:2], items[1::2], strict=True))
    vars(ordered).update(items[-1])
    return ordered


def _own_device(kind: str) -> torch.device:
    """This rank's current device of that kind, or the CPU if it has none."""
    accelerator = None if kind == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator is not None and accelerator.type == kind else CPU
