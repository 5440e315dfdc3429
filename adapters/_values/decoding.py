"""From a header that `encoding` wrote to empty buffers, and from the filled buffers to the value."""

from __future__ import annotations

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from .._environment.signals import reraise_if_from_handler
from .._errors.classes import MalformedError
from .._errors.wording import summarize
from .._transport import devices
from .._transport.buffers import allocate
from .._transport.interface import CPU
from . import arrays, tensors
from .message import NO_PAYLOAD, Payload
from .nest import MAX_DEPTH

_NUMPY_KINDS = ("array", "scalar", "bytes")
_CONTAINERS = ("dict", "list", "tuple", "OrderedDict")

# NumPy, torch and Python each have their own ways to reject what a header asks for.
_REJECTIONS = (ArithmeticError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError)

_parse = msgspec.json.Decoder(tuple[Any, list[tuple[str, str, list[int]]], list[int]]).decode


class Decoder:
    """Call `allocate`, fill `payload`, and then call `value`. Each leaf owns its memory, so none keeps another alive.

    It raises `MalformedError` for a header that `encoding` cannot have written.
    """

    payload = NO_PAYLOAD
    tracked: Sequence[torch.Tensor] = ()  # the received tensors whose originals require grad
    _buffers: Sequence[Any] = ()

    def __init__(self, header: bytes) -> None:
        try:
            self._tree, self.specs, self._tracked = _parse(header)
        except msgspec.ValidationError as error:
            raise _malformed(str(error)) from None
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise _malformed(f"it is not valid JSON ({error})") from None

    def lone_tensor(self, max_bytes: float) -> tuple[str, torch.dtype, list[int]] | None:
        """The kind, dtype and shape, if the value is one tensor that does not require grad."""
        is_lone = self._tree == ["buffer", 0] and len(self.specs) == 1 and not self._tracked
        return self._read_specs(max_bytes)[0] if is_lone and self.specs[0][0] not in _NUMPY_KINDS else None

    def allocate(
        self,
        max_bytes: float = math.inf,
        accelerator: Callable[[], torch.device] = lambda: CPU,
        into: torch.Tensor | None = None,
    ) -> None:
        """It allocates nothing if the buffers would exceed `max_bytes`. A `lone_tensor` may be received `into` one."""
        self.payload, buffers = Payload([], []), list[Any]()
        for kind, dtype, shape in self._read_specs(max_bytes):
            if kind in _NUMPY_KINDS:
                buffers.append(_checked(np.empty, shape, dtype))
                self.payload.host.append(_checked(arrays.as_bytes, buffers[-1]))
            else:
                device = devices.for_received(kind, accelerator)
                buffers.append(_checked(allocate, shape, dtype, device) if into is None else into)
                (self.payload.host if kind == "cpu" else self.payload.device).append(buffers[-1])
        self._buffers = buffers
        self.tracked = [self._leaf(index) for index in self._tracked]
        if not all(map(tensors.is_differentiable, self.tracked)):
            raise _malformed("it asks for a gradient where there can be none")

    def differentiable(self) -> list[torch.Tensor]:
        return list(filter(tensors.is_differentiable, self._buffers))

    def value(self, allow_pickle: bool, local_classes: Mapping[str, type]) -> Any:
        """`local_classes` are this rank's versions of classes that the sender defined inside a function."""
        if type(self._tree) is not list:
            return self._tree
        self._allow_pickle = allow_pickle
        self._local_classes = local_classes
        return self._build(self._tree, 0)

    def _read_specs(self, max_bytes: float) -> list[tuple[str, Any, list[int]]]:
        specs = [(kind, _checked(_read_dtype, kind, dtype), shape) for kind, dtype, shape in self.specs]
        if any(size < 0 for _, _, shape in specs for size in shape):
            raise _malformed("a size is negative")
        if sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in specs) > max_bytes:
            raise _malformed("it describes more bytes than its sender has announced")
        return specs

    def _leaf(self, index: int) -> Any:
        if not 0 <= index < len(self._buffers) or self.specs[index][0] == "bytes":
            raise _malformed(f"it has no tensor or array {index}")
        return self._buffers[index][()] if self.specs[index][0] == "scalar" else self._buffers[index]

    def _bytes(self, index: int) -> bytes:
        if not 0 <= index < len(self._buffers) or self.specs[index][0] != "bytes":
            raise _malformed(f"it has no bytes {index}")
        return bytes(self._buffers[index].tobytes())

    def _build(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            return node
        if node and node[0] in _CONTAINERS:
            if depth >= MAX_DEPTH:
                raise _malformed(f"it is nested more than {MAX_DEPTH} deep")
            items = node[1:]
            if list in map(type, items):
                items = [self._build(item, depth + 1) for item in items]
            return _checked(_container, node[0], items)
        match node:
            case ["buffer", index] if type(index) is int:
                return self._leaf(index)
            case ["pickle", int(index)]:
                return self._unpickle(self._bytes(index))
        return _checked(self._build_scalar, node)

    def _build_scalar(self, node: Any) -> Any:
        match node:
            case ["str" | "str_" as tag, int(index)]:
                return (str if tag == "str" else np.str_)(self._bytes(index).decode(errors="surrogatepass"))
            case ["bytes" | "bytearray" | "bytes_" as tag, int(index)]:
                return {"bytes": bytes, "bytearray": bytearray, "bytes_": np.bytes_}[tag](self._bytes(index))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["complex", str(real), str(imaginary)]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
        raise ValueError("it has an unknown kind of node")

    def _unpickle(self, pickled: bytes) -> Any:
        if not self._allow_pickle:
            raise TypeError("a member sent a pickled object, and allow_pickle is False on this rank")
        return _Unpickler(io.BytesIO(pickled), self._resolve).load()

    def _resolve(self, reference: int | str) -> Any:
        if isinstance(reference, int):
            return self._leaf(reference)
        if reference not in self._local_classes:
            raise TypeError(
                f"a member sent a {reference}, which this rank cannot find; define that class at module level"
            )
        return self._local_classes[reference]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(pid)


def _malformed(reason: str) -> MalformedError:
    return MalformedError(f"a received header is malformed: {reason}")


def _checked(build: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return build(*arguments)
    except (MalformedError, torch.OutOfMemoryError):
        raise
    except _REJECTIONS as error:
        reraise_if_from_handler(error)
        raise _malformed(summarize(error)) from error


def _read_dtype(kind: str, text: str) -> Any:
    return arrays.dtype_from_text(text) if kind in _NUMPY_KINDS else tensors.DTYPES[text]


def _container(tag: str, items: list[Any]) -> Any:
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if tag != "OrderedDict":
        return items if tag == "list" else tuple(items)
    ordered = OrderedDict(zip(items[:-1:2], items[1::2], strict=True))
    vars(ordered).update(dict.items(items[-1]))
    return ordered
