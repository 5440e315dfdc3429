"""The ranks of the pytest plugin's jobs: what pytest sends them for one test, and how they run it."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import faulthandler
import functools
import importlib.util
import inspect
import os
import pickle
import select
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Client
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from .. import _thread_pool
from .._api import lifecycle

# Short enough that a hang is explained by the library before the plugin gives up.
_TIMEOUT = 40

connection: Any = None  # to pytest
number = 0
size = 1


def sync(mine: Any = None) -> Any:
    """Wait until every rank has called this, and return what each passed. It does not go through rankgroup."""
    connection.send(("sync", mine))
    return connection.recv()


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
                if value is None:
                    patch.delenv(name, raising=False)
                else:
                    patch.setenv(name, value)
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


@functools.cache
def _load(name: str, file: str) -> ModuleType:
    """Import a test module with pytest's assertion rewriting."""
    spec = importlib.util.spec_from_file_location(name, file)
    source = Path(file).read_bytes()
    assert spec is not None
    tree = ast.parse(source)
    rewrite_asserts(tree, source, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module


def _call(request: Request) -> Any:
    owner: Any = _load(request.place.module, request.place.file)
    *classes, function = request.place.names
    for name in classes:
        owner = getattr(owner, name)
    arguments = pickle.loads(request.arguments)  # after the import, since they may use the module's classes
    with request.environment.warnings_filtered(), contextlib.ExitStack() as stack:
        for argument in arguments.values():
            if isinstance(argument, pytest.MonkeyPatch):
                stack.callback(argument.undo)
        result = getattr(owner() if classes else owner, function)(**arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def _end_with_pytest() -> None:
    """Exit when pytest's connection closes. If pytest is killed, nothing else would stop a rank that hangs."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()
    os._exit(1)


def serve(address: str) -> None:
    global number, size, connection
    faulthandler.register(signal.SIGUSR1)
    lifecycle.init(timeout=_TIMEOUT)
    running_with: Any = {}
    number, size = lifecycle.rank(), lifecycle.world_size()
    connection = Client(address)
    connection.send((number, os.getpid()))
    _thread_pool.submit(_end_with_pytest, long_lived=True)
    while request := connection.recv():
        try:
            with request.environment.adopted():
                if request.init != running_with or not lifecycle.is_initialized():
                    lifecycle.shutdown()
                    if request.init is not None:
                        lifecycle.init(**{"timeout": _TIMEOUT, **request.init})
                running_with = request.init
                reply = pickle.dumps(("passed", _call(request)))
                if request.shuts_down:
                    sync()  # so that no test sees a peer leave unless it asks to
                    lifecycle.shutdown()
        except pytest.skip.Exception as skip:
            reply = pickle.dumps(("skipped", str(skip)))
        except pytest.xfail.Exception as xfail:
            reply = pickle.dumps(("xfailed", str(xfail)))
        except BaseException as error:
            reply = pickle.dumps(("failed", "".join(traceback.format_exception(error))))
        sys.stdout.flush()
        connection.send_bytes(reply)


if __name__ == "__main__":
    importlib.import_module(f"{__package__}.pytest_rank").serve(sys.argv[1])  # the copy that tests import
