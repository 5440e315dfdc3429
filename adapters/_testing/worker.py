"""The script of a long-lived job's ranks."""

from __future__ import annotations

import ast
import faulthandler
import functools
import importlib.util
import os
import pickle
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from .._api import lifecycle
from . import rank
from .job import Request

# Short enough that a hang is explained by the library before the plugin gives up.
_TIMEOUT = 40


@functools.cache
def _load(name: str, file: str) -> ModuleType:
    """Import a test module with pytest's talkative asserts."""
    spec, source = importlib.util.spec_from_file_location(name, file), Path(file).read_bytes()
    assert spec is not None
    tree = ast.parse(source)
    rewrite_asserts(tree, source, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module


def _call(request: Request) -> Any:
    sys.path[:] = request.search_path
    owner: Any = _load(request.module, request.file)
    *classes, function = request.qualified_name.split(".")
    for name in classes:
        owner = getattr(owner, name)
    arguments = pickle.loads(request.arguments)  # once the module is there, for the classes that it defines
    with warnings.catch_warnings():
        warnings.resetwarnings()
        for each in reversed(request.warning_filters):
            warnings.filterwarnings(*each)
        return getattr(owner() if classes else owner, function)(**arguments)


def _serve(address: str) -> None:
    faulthandler.register(signal.SIGUSR1)
    lifecycle.init(timeout=_TIMEOUT)
    running_with: Any = {}
    rank.number, rank.size, rank.connection = lifecycle.rank(), lifecycle.world_size(), Client(address)
    rank.connection.send((rank.number, os.getpid()))
    while request := rank.connection.recv():
        try:
            if request.init != running_with:
                lifecycle.shutdown()
                if request.init is not None:
                    lifecycle.init(**{"timeout": _TIMEOUT, **request.init})
            running_with = request.init
            reply = ("passed", _call(request))
            if request.restart or request.init is None:
                rank.sync()  # so that no test sees a peer leave unless it asks to
                lifecycle.shutdown()
                running_with = None
        except pytest.skip.Exception as skip:
            reply = ("skipped", str(skip))
        except BaseException as error:
            reply = ("failed", "".join(traceback.format_exception(error)))
        sys.stdout.flush()
        rank.connection.send(reply)


if __name__ == "__main__":
    _serve(sys.argv[1])
