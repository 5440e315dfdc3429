"""Reading JSON that came from elsewhere, against a type."""

from __future__ import annotations

import functools
import json
import types
import typing
from typing import Any, Literal

from .errors import MalformedError


def read_json(text: str | bytes, expected: Any, what: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{what} is not valid JSON ({error})") from None
    check(value, expected, what)
    return value


def check(value: Any, expected: Any, what: str) -> None:
    if (place := _misfit(value, expected)) is not None:
        raise MalformedError(f"{what} is malformed{' at ' if place else ''}{place}")


_fields = functools.cache(typing.get_type_hints)


def _misfit(value: Any, expected: Any) -> str | None:
    """The path to the first part that does not fit. A tuple stands for a list, and unknown keys pass."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    parts: list[tuple[Any, Any, Any]]
    if expected is Any:
        return None
    if origin in (types.UnionType, typing.Union):
        return None if any(_misfit(value, option) is None for option in arguments) else ""
    if origin is Literal:
        return None if value in arguments else ""
    if origin is list and type(value) is list:
        parts = [(index, item, arguments[0]) for index, item in enumerate(value)]
    elif origin is tuple and type(value) is list and len(value) == len(arguments):
        parts = list(zip(range(len(value)), value, arguments, strict=True))
    elif origin is dict and type(value) is dict:
        parts = [(key, item, arguments[1]) for key, item in value.items()]
    elif typing.is_typeddict(expected) and type(value) is dict:
        parts = [(key, value.get(key, ...), kind) for key, kind in _fields(expected).items()]
    elif expected is float:
        return None if type(value) in (int, float) else ""
    else:
        return None if type(value) is expected else ""
    for key, item, kind in parts:
        if (place := _misfit(item, kind)) is not None:
            return f"[{key!r}]{place}"
    return None
