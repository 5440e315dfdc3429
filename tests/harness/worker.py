"""The script of a long-lived job's ranks."""

import ast
import faulthandler
import functools
import importlib.util
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path

from _pytest.assertion.rewrite import rewrite_asserts

import rankgroup as rg

from . import rank

# Short enough that a hang is explained by the library before the harness gives up.
_TIMEOUT = 40


@functools.cache
def load(name):
    """Import a test module with pytest's talkative asserts."""
    spec = importlib.util.find_spec(name)
    source = Path(spec.origin).read_bytes()
    tree = ast.parse(source)
    rewrite_asserts(tree, source, spec.origin)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, spec.origin, "exec"), vars(module))
    return module


def serve(address):
    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("error")
    load("tests.oracle")
    rg.init(timeout=_TIMEOUT)
    running_with = {}
    rank.number, rank.size, rank.connection = rg.rank(), rg.world_size(), Client(address)
    rank.connection.send((rank.number, os.getpid()))
    while request := rank.connection.recv():
        module, function, arguments, init, restart = request
        try:
            if init != running_with:
                rg.shutdown()
                if init is not None:
                    rg.init(**{"timeout": _TIMEOUT, **init})
            result = getattr(load(module), function)(**arguments)
            running_with = None if restart or init is None else init
            if running_with is None:
                rank.sync()  # so that no test sees a peer leave unless it asks to
                rg.shutdown()
            rank.connection.send(("passed", result))
        except BaseException:
            rank.connection.send(("failed", traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
