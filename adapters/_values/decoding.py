"""From a header that `encoding` wrote to empty buffers, and from the filled buffers to the value."""

from __future__ import annotations

import functools
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch

from .._base import devices
from .._base.backend import CPU
from .._base.buffers import blank
from .._base.errors import MalformedError, summarize
from .._base.schema import read_json
from . import arrays, tensors
from .nest import MAX_DEPTH
from .parcel import Body

_NUMPY_KINDS = ("array", "scalar", "bytes")
_CACHED = 64 << 10  # a loop sends the same header again and again
_Header = tuple[Any, list[tuple[str, str, list[int]]], list[int]]


class Arrival:
    """Fill `body`, then call `value`. Each leaf owns its memory, so none keeps another alive."""

    def __init__(
        self,
        head: bytes,
        most_bytes: float = math.inf,
        accelerator: Callable[[], torch.device] = lambda: CPU,
        place: torch.Tensor | None = None,
    ) -> None:
        """Raises `MalformedError`, and allocates nothing, if the buffers would exceed `most_bytes`.

        A `lone_tensor` may be given a `place`.
        """
        self.body = Body([], [])
        self._accelerator, self._place = accelerator, place
        self._tree, self.specs, typed, tracked = _read(head, most_bytes)
        self._buffers: list[tuple[str, Any]] = _sensibly(list, starmap(self._allocate, typed))
        self.tracked: list[torch.Tensor] = [self._leaf(index) for index in tracked]  # whose originals require grad
        if not all(map(tensors.is_differentiable, self.tracked)):
            raise MalformedError("a received header is malformed: it asks for a gradient where there can be none")

    def differentiable(self) -> list[torch.Tensor]:
        return [buffer for _, buffer in self._buffers if tensors.is_differentiable(buffer)]

    def value(self, *, allow_pickle: bool, records: Mapping[str, type]) -> Any:
        """`records` are the classes to use where the sender's were defined inside a function."""
        self._allow_pickle = allow_pickle
        self._records = records
        return self._build(self._tree, 0)

    def _allocate(self, kind: str, dtype: Any, shape: list[int]) -> tuple[str, Any]:
        if kind in _NUMPY_KINDS:
            array = np.empty(shape, dtype)
            self.body.host.append(arrays.raw(array))
            return kind, array
        tensor = self._place if self._place is not None else blank(shape, dtype, devices.home(kind, self._accelerator))
        (self.body.host if kind == "cpu" else self.body.device).append(tensor)
        return kind, tensor

    def _leaf(self, index: int) -> Any:
        if not 0 <= index < len(self._buffers) or self._buffers[index][0] == "bytes":
            raise MalformedError(f"a received header is malformed: it has no tensor or array {index}")
        kind, buffer = self._buffers[index]
        return buffer[()] if kind == "scalar" else buffer

    def _bytes(self, index: int) -> bytes:
        if not 0 <= index < len(self._buffers) or self._buffers[index][0] != "bytes":
            raise MalformedError(f"a received header is malformed: it has no bytes {index}")
        return bytes(self._buffers[index][1].tobytes())

    def _build(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            if type(node) is dict:
                raise MalformedError("a received header is malformed: it has an unknown kind of node")
            return node
        match node:
            case ["buffer", index] if type(index) is int:
                return self._leaf(index)
            case ["list" | "tuple" | "dict" | "OrderedDict" as tag, *children]:
                if depth >= MAX_DEPTH:
                    raise MalformedError(f"a received header is nested more than {MAX_DEPTH} deep")
                items = [self._build(child, depth + 1) for child in children]
                return _sensibly(_container, tag, items)
            case ["pickle", int(index)]:
                return self._unpickle(self._bytes(index))
        return _sensibly(self._build_atom, node)

    def _build_atom(self, node: Any) -> Any:
        match node:
            case ["str" | "str_" as tag, int(index)]:
                return (str if tag == "str" else np.str_)(self._bytes(index).decode(errors="surrogatepass"))
            case ["bytes" | "bytearray" | "bytes_" as tag, int(index)]:
                return {"bytes": bytes, "bytearray": bytearray, "bytes_": np.bytes_}[tag](self._bytes(index))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
        raise ValueError("it has an unknown kind of node")

    def _unpickle(self, pickled: bytes) -> Any:
        if not self._allow_pickle:
            raise TypeError("a member sent a pickled object, and allow_pickle is False on this rank")
        return _Unpickler(io.BytesIO(pickled), self._resolve).load()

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


def lone_tensor(head: bytes, most_bytes: float) -> tuple[str, torch.dtype, list[int]] | None:
    """The kind, dtype and shape of a value that is one tensor, which does not require grad."""
    tree, _, typed, tracked = _read(head, most_bytes)
    is_lone = tree == ["buffer", 0] and len(typed) == 1 and typed[0][0] not in _NUMPY_KINDS and not tracked
    return typed[0] if is_lone else None


def _read(head: bytes, most_bytes: float) -> Sequence[Any]:
    *parsed, size = (_parse_again if len(head) <= _CACHED else _parse)(head)
    if size > most_bytes:
        raise MalformedError("a received header is malformed: it describes more bytes than its sender has announced")
    return parsed


def _parse(head: bytes) -> tuple[Any, ...]:
    tree, specs, tracked = read_json(head, _Header, "a received header")
    typed = [(kind, _sensibly(_read_dtype, kind, dtype), shape) for kind, dtype, shape in specs]
    if any(size < 0 for _, _, shape in typed for size in shape):
        raise MalformedError("a received header is malformed: a size is negative")
    return tree, specs, typed, tracked, sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in typed)


_parse_again = functools.lru_cache(32)(_parse)


def _sensibly(build: Callable[..., Any], *arguments: Any) -> Any:
    """NumPy, torch and Python each have their own ways to reject what a header asks for."""
    try:
        return build(*arguments)
    except (MalformedError, torch.OutOfMemoryError):
        raise
    except (ArithmeticError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise MalformedError(f"a received header is malformed ({summarize(error)})") from error


def _read_dtype(kind: str, text: str) -> Any:
    return arrays.dtype_from_text(text) if kind in _NUMPY_KINDS else tensors.DTYPES[text]


def _container(tag: str, items: list[Any]) -> Any:
    if tag in ("list", "tuple"):
        return items if tag == "list" else tuple(items)
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    ordered = OrderedDict(zip(items[:-1:2], items[1::2], strict=True))
    vars(ordered).update(dict.items(items[-1]))
    return ordered
