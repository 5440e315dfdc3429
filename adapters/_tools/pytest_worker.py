"""The script of a long-lived job's ranks."""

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
from multiprocessing.connection import Client
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from .. import _thread_pool
from .._api import lifecycle
from . import pytest_rank
from .pytest_request import Request

# Short enough that a hang is explained by the library before the plugin gives up.
_TIMEOUT = 40


@functools.cache
def _load(name: str, file: str) -> ModuleType:
    """Import a test module with pytest's assertion rewriting."""
    spec, source = importlib.util.spec_from_file_location(name, file), Path(file).read_bytes()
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
    hang_up.register(pytest_rank.connection, select.POLLHUP)
    hang_up.poll()
    os._exit(1)


def _serve(address: str) -> None:
    faulthandler.register(signal.SIGUSR1)
    lifecycle.init(timeout=_TIMEOUT)
    running_with: Any = {}
    pytest_rank.number, pytest_rank.size, pytest_rank.connection = (
        lifecycle.rank(),
        lifecycle.world_size(),
        Client(address),
    )
    pytest_rank.connection.send((pytest_rank.number, os.getpid()))
    _thread_pool.submit(_end_with_pytest, long_lived=True)
    while request := pytest_rank.connection.recv():
        try:
            with request.environment.adopted():
                if request.init != running_with or not lifecycle.is_initialized():
                    lifecycle.shutdown()
                    if request.init is not None:
                        lifecycle.init(**{"timeout": _TIMEOUT, **request.init})
                running_with = request.init
                reply = pickle.dumps(("passed", _call(request)))
                if request.shuts_down:
                    pytest_rank.sync()  # so that no test sees a peer leave unless it asks to
                    lifecycle.shutdown()
        except pytest.skip.Exception as skip:
            reply = pickle.dumps(("skipped", str(skip)))
        except pytest.xfail.Exception as xfail:
            reply = pickle.dumps(("xfailed", str(xfail)))
        except BaseException as error:
            reply = pickle.dumps(("failed", "".join(traceback.format_exception(error))))
        sys.stdout.flush()
        pytest_rank.connection.send_bytes(reply)


if __name__ == "__main__":
    _serve(sys.argv[1])
