"""Long lists of similar items, encoded and decoded without a Python call for each item.

A column is a list of values. It is split, by type and then by position or key, until only columns of one simple type
are left. Each of those travels as one buffer. These nodes of a header each stand for a list:

    ["items", *nodes]               a few values, or those that have no faster form
    ["literals", buffer]            None, bools, numbers and strings, as MessagePack
    ["blobs", buffer]               short bytes, as MessagePack
    ["scalars", array]              NumPy numbers of one type
    ["rows", tag, keys, *columns]   lists, tuples or dicts that have the same length or keys, with a column for each
    ["ragged", tag, lengths, items] other lists, tuples or dicts
    ["mixed", choices, *columns]    for each value, which of the columns it comes from
    ["repeats", indices, column]    for each value, where it is in a column of distinct objects
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice, repeat
from typing import Any, Protocol

import msgspec
import numpy as np

from .._signals import reraise_if_from_handler
from .arrays import SHORT

MANY = 128
"""A buffer costs about as much as this many items in the header."""

_NUMBERS = frozenset([type(None), bool, int, float])
_LITERALS = _NUMBERS | {str}
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLefdFD")
_CONTAINERS = frozenset([list, tuple, dict])
_SPLIT = _LITERALS | _NUMPY_NUMBERS | _CONTAINERS | {bytes}

_pack = msgspec.msgpack.Encoder().encode
_UNPACK: dict[str, Callable[[Any], Any]] = {
    "literals": msgspec.msgpack.Decoder(list[bool | int | float | str | None]).decode,
    "blobs": msgspec.msgpack.Decoder(list[bytes]).decode,
}


class Writer(Protocol):
    def node(self, value: Any, depth: int) -> Any: ...
    def add_bytes(self, data: bytes) -> int: ...
    def inside(self, depth: int) -> int: ...


class Reader(Protocol):
    def build(self, node: Any, depth: int) -> Any: ...
    def bytes_at(self, index: int) -> bytes | bytearray: ...
    def inside(self, depth: int) -> int: ...


def write(writer: Writer, values: Sequence[Any], depth: int) -> list[Any]:
    """A node for a list of these values, which lie at `depth`."""
    node = _in_bulk(writer, values, depth) if len(values) >= MANY else None
    return node or ["items", *map(writer.node, values, repeat(depth))]


def read(reader: Reader, node: Any, depth: int) -> list[Any]:
    """The list that `write` was given. A node that it cannot have written raises one of Python's usual errors."""
    match node:
        case ["items", *items]:
            return [*map(reader.build, items, repeat(depth))] if list in map(type, items) else items
        case ["literals" | "blobs" as tag, int(index)]:
            values: list[Any] = _UNPACK[tag](reader.bytes_at(index))
            return values
        case ["scalars", ["buffer", _] as array]:
            return list(_numbers(reader.build(array, depth)))
        case ["rows", "list" | "tuple" as tag, None, *columns]:
            rows = zip(*[read(reader, column, reader.inside(depth)) for column in columns], strict=True)
            return list(rows if tag == "tuple" else map(list, rows))
        case ["rows", "dict", list(keys), *columns]:
            return _read_dicts(reader, keys, columns, reader.inside(depth))
        case ["ragged", "list" | "tuple" | "dict" as tag, lengths, column]:
            items, sizes = read(reader, column, reader.inside(depth)), read(reader, lengths, depth)
            rest = iter(_of_length(items, sum(sizes) * (2 if tag == "dict" else 1)))
            source = zip(rest, rest, strict=True) if tag == "dict" else rest
            return list(map({"list": list, "tuple": tuple, "dict": dict}[tag], map(islice, repeat(source), sizes)))
        case ["mixed", choices, *columns]:
            sources, chosen = [iter(read(reader, column, depth)) for column in columns], read(reader, choices, depth)
            return _of_length(list(map(next, map(sources.__getitem__, chosen))), len(chosen))
        case ["repeats", indices, column]:
            return list(map(read(reader, column, depth).__getitem__, read(reader, indices, depth)))
    raise ValueError("it has an unknown kind of column")


def _in_bulk(writer: Writer, values: Sequence[Any], depth: int) -> list[Any] | None:
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return _packed(writer, "literals", values)
    if kinds.isdisjoint(_SPLIT):
        return None
    if len(kinds) > 1 and not kinds <= _LITERALS:
        return _mixed(writer, values, depth)
    kind = kinds.pop()
    if kind in _NUMPY_NUMBERS:
        return ["scalars", writer.node(np.fromiter(values, kind, len(values)), depth)]
    if node := _repeats(writer, values, depth):
        return node
    if kind in _CONTAINERS:
        return _containers(writer, kind, values, writer.inside(depth))
    if kind is bytes:  # long ones are sent from where they are
        return _packed(writer, "blobs", values) if max(map(len, values)) <= SHORT else None
    return _packed(writer, "literals", values)


def _packed(writer: Writer, tag: str, values: Sequence[Any]) -> list[Any] | None:
    try:
        return [tag, writer.add_bytes(_pack(values))]
    except (OverflowError, UnicodeError, msgspec.EncodeError) as error:  # an int beyond 64 bits, or a lone surrogate
        reraise_if_from_handler(error)
        return None


def _mixed(writer: Writer, values: Sequence[Any], depth: int) -> list[Any]:
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(map(type, values)))}
    choices = [*map(numbers.__getitem__, map(type, values))]
    columns = ([*compress(values, map(number.__eq__, choices))] for number in numbers.values())
    return ["mixed", write(writer, choices, depth), *[write(writer, column, depth) for column in columns]]


def _repeats(writer: Writer, values: Sequence[Any], depth: int) -> list[Any] | None:
    """An object that is listed again travels once. Without this, a list that holds itself would grow at each level."""
    # An array of objects holds their addresses. Reading those takes a quarter of the time of calling `id` on each.
    ids = np.frombuffer(np.fromiter(values, object, len(values)).tobytes(), np.intp)
    ordered = np.sort(ids)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    if is_first.all():
        return None
    indices = np.searchsorted(ordered[is_first], ids)
    places = np.empty(np.count_nonzero(is_first), np.intp)
    places[indices] = np.arange(len(values))
    distinct = [*map(values.__getitem__, places.tolist())]
    column = write(writer, distinct, depth)
    return ["repeats", _packed(writer, "literals", indices.tolist()), column]


def _containers(writer: Writer, kind: type, values: Sequence[Any], depth: int) -> list[Any]:
    lengths = [*map(len, values)]
    if 0 < lengths[0] < MANY and lengths.count(lengths[0]) == len(lengths):
        width, keys = lengths[0], [*chain.from_iterable(values)] if kind is dict else None
        # Equal keys of different types, such as 1 and True, must not be taken for each other.
        if keys is None or (operator.countOf(map(type, keys), str) == len(keys) and keys == keys[:width] * len(values)):
            keys = keys and keys[:width]
            columns = ([*map(operator.itemgetter(key), values)] for key in keys or range(width))
            names = keys and write(writer, keys, depth)
            return ["rows", kind.__name__, names, *[write(writer, column, depth) for column in columns]]
    items = chain.from_iterable(chain.from_iterable(map(dict.items, values)) if kind is dict else values)
    column = write(writer, [*items], depth)
    return ["ragged", kind.__name__, _packed(writer, "literals", lengths), column]


def _read_dicts(reader: Reader, keys: list[Any], columns: Sequence[Any], depth: int) -> list[Any]:
    template = dict.fromkeys(read(reader, keys, depth))
    rows: list[dict[Any, Any]] = []
    for key, node in zip(template, columns, strict=True):
        column = read(reader, node, depth)
        rows = rows or [*map(dict.copy, repeat(template, len(column)))]
        deque(map(operator.setitem, rows, repeat(key), _of_length(column, len(rows))), maxlen=0)  # a loop in C
    return rows


def _of_length(column: list[Any], length: int) -> list[Any]:
    if len(column) != length:
        raise ValueError("its columns differ in length")
    return column


def _numbers(array: Any) -> Any:
    if type(array) is not np.ndarray or array.ndim != 1 or array.dtype.type not in _NUMPY_NUMBERS:
        raise ValueError("its scalars are not a row of numbers")
    return array
