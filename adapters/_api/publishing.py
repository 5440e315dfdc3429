"""Giving every public name its public module, and keeping `torch.compile` out of it."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from .._communicator.work import JointWork
from ..torch.private import keep_from_compiler


def publish(package: str, public: Sequence[Any]) -> None:
    for each in public:
        each.__module__ = package  # pickles and tracebacks name the public place, so private modules are free to move
    for each in (*public, JointWork):
        members = (
            [getattr(member, "fget", member) for member in vars(each).values()] if isinstance(each, type) else [each]
        )
        for function in members:
            if isinstance(function, FunctionType):
                keep_from_compiler(function)
