"""What pytest sends the ranks for one test, and how they apply its environment and warning filters."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pytest


class Place(NamedTuple):
    module: str
    file: str
    names: tuple[str, ...]  # of any classes, and then of the function


class TestEnvironment(NamedTuple):
    """What a test's fixtures and marks may have changed in pytest's process."""

    folder: str
    variables: Mapping[str, str | None]  # those that differ from the job's start
    search_path: list[str]
    warning_filters: list[bytes]

    @classmethod
    def here(cls, environment: Mapping[str, str], at_start: Mapping[str, str]) -> TestEnvironment:
        changed = {name: environment.get(name) for name, _ in environment.items() ^ at_start.items()}
        return cls(os.getcwd(), changed, sys.path, list(_pickled_filters()))

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            os.chdir(self.folder)
            sys.path[:] = self.search_path
            for name, value in self.variables.items():
                patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
            yield

    @contextlib.contextmanager
    def warnings_filtered(self) -> Iterator[None]:
        filters = []
        for each in reversed(self.warning_filters):
            with contextlib.suppress(AttributeError, ImportError):  # an unimportable category cannot be raised
                filters.append(pickle.loads(each))
        with warnings.catch_warnings():
            warnings.resetwarnings()
            for arguments in filters:
                warnings.filterwarnings(*arguments)
            yield


class Request(NamedTuple):
    place: Place
    arguments: bytes
    init: Mapping[str, Any] | None
    restart: bool
    environment: TestEnvironment

    @property
    def shuts_down(self) -> bool:
        return self.restart or self.init is None


def _pickled_filters() -> Iterator[bytes]:
    def text(pattern: Any) -> str:
        return getattr(pattern, "pattern", pattern) or ""

    for action, message, category, module, line in warnings.filters:
        with contextlib.suppress(AttributeError, pickle.PicklingError):  # the category is a local class
            yield pickle.dumps((action, text(message), category, text(module), line))
