"""Checking JSON from a peer or a file against the type that it should have."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from .classes import MalformedError


def read_json(text: str | bytes, expected: Any, what: str) -> Any:
    try:
        value = json.loads(text)  # unlike msgspec's parser, it reads NaN and infinities
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{what} is not valid JSON ({error})") from None
    return convert(value, expected, what)


def convert(value: Any, expected: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise MalformedError(f"{what} is malformed ({error})") from None
