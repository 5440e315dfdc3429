"""Any value as a JSON header and raw buffers.

The header is `[tree, buffers, tracked]`. Each buffer is `[kind, dtype, shape]`, where the kind is a torch
device type, "array" or "scalar" (NumPy) or "bytes". In the tree, None, bools, floats, strings and small ints
stand for themselves, and all else is a list that starts with a tag. `tracked` numbers the buffers that require grad.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import pickle
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.buffers import from_bytes
from .._base.errors import summarize
from . import arrays, tensors
from .nest import MAX_DEPTH, Nest
from .parcel import Body, Parcel

_LONGEST_INLINE_STRING = 4096

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: Any, *, allow_pickle: bool, track: bool = False) -> Parcel:
    """Raises `TypeError` for what cannot be sent. The buffers are views of the value where possible."""
    encoder = _Encoder(allow_pickle)
    try:
        tree = encoder.node(value, 0)
    except _TooDeepError:
        encoder = _Encoder(allow_pickle)
        tree = encoder.pickled(value, f"a value that holds itself, or is nested more than {MAX_DEPTH} deep,")
    tracked = encoder.tracked if track else {}
    head = _to_json([tree, encoder.specs, list(tracked)]).encode()
    return Parcel(head, encoder.body, encoder.records, encoder.specs, list(tracked.values()))


def _local_record_name(candidate: object) -> str | None:
    """For a dataclass or named tuple that pickle cannot find, because a function defined it."""
    if not isinstance(candidate, type) or not (dataclasses.is_dataclass(candidate) or hasattr(candidate, "_make")):
        return None
    found: Any = sys.modules.get(candidate.__module__)
    for name in candidate.__qualname__.split("."):
        found = getattr(found, name, None)
    return None if found is candidate else f"{candidate.__module__}.{candidate.__qualname__}"


class _TooDeepError(Exception):
    pass


class _Encoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self.specs: list[Sequence[Any]] = []
        self.body = Body([], [])
        self.records: dict[str, type] = {}
        self.tracked: dict[int, torch.Tensor] = {}
        self.leaves: set[int] = set()  # the ids of those in containers that are pickled
        self._seen: dict[int, tuple[int, object]] = {}  # the object is held so that its id stays its own

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            return value if value.bit_length() <= 64 else ["int", hex(value)]
        if kind is str and value.isascii() and len(value) <= _LONGEST_INLINE_STRING:
            return value
        if (index := self.buffer(value)) is not None:
            return ["buffer", index]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (str, np.str_):
            return [kind.__name__, self._bytes(value.encode(errors="surrogatepass"))]
        if kind in (bytes, bytearray, np.bytes_):
            return [kind.__name__, self._bytes(value)]
        if kind in (list, tuple):
            items = value
        elif kind in (dict, OrderedDict):
            items = [item for pair in value.items() for item in pair]
            if kind is OrderedDict:
                items.append(vars(value))  # where a state dict keeps its version numbers
        else:
            return self.pickled(value, f"a {kind.__name__}")
        if depth >= MAX_DEPTH:
            raise _TooDeepError
        return [kind.__name__, *[self.node(item, depth + 1) for item in items]]

    def buffer(self, leaf: Any) -> int | None:
        """The number of a tensor's or array's buffer. One that appears twice travels once."""
        if id(leaf) in self._seen:
            return self._seen[id(leaf)][0]
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.admitted(leaf)
            index = self._add(tensors.spec(tensor), tensors.dense(tensor))
            if leaf.requires_grad:
                self.tracked[index] = leaf
        elif arrays.is_numpy(leaf):
            kind = "scalar" if isinstance(leaf, np.generic) else "array"
            index = self._add([kind, arrays.dtype_to_text(leaf.dtype), leaf.shape], arrays.raw(leaf))
        else:
            return None
        self._seen[id(leaf)] = (index, leaf)
        return index

    def pickled(self, value: Any, what: str) -> list[Any]:
        if not self._allow_pickle:
            raise TypeError(
                f"{what} can be sent only as a pickle, and allow_pickle is False; "
                "use tensors, arrays, numbers, strings, bytes, None, dicts, lists and tuples"
            )
        with contextlib.suppress(TypeError):  # too deep a nest
            self.leaves |= set(map(id, Nest(value).leaves))
        file = io.BytesIO()
        try:
            _Pickler(file, self).dump(value)
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled, so it cannot be sent ({summarize(error)})") from error
        return ["pickle", self._bytes(file.getbuffer())]

    def _bytes(self, data: bytes | bytearray | memoryview) -> int:
        writable = bytearray(data) if isinstance(data, bytes | bytearray) else data
        return self._add(["bytes", "|u1", [len(data)]], from_bytes(writable))

    def _add(self, spec: Sequence[Any], data: torch.Tensor) -> int:
        (self.body.host if data.is_cpu else self.body.device).append(data)
        self.specs.append(spec)
        return len(self.specs) - 1


class _Pickler(pickle.Pickler):
    """Leaves tensors and arrays out, to travel as buffers."""

    def __init__(self, file: io.BytesIO, encoder: _Encoder) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._encoder = encoder

    def persistent_id(self, obj: Any) -> int | str | None:
        if isinstance(obj, torch.nn.Parameter) and id(obj) not in self._encoder.leaves:
            return None  # it pickles itself around a plain tensor, and so a module stays a module
        if name := _local_record_name(obj):
            self._encoder.records[name] = obj
            return name
        return self._encoder.buffer(obj)
