"""A default group for a test's 4 ranks, which no launcher has given one."""

import contextlib
import functools
import inspect
import logging.handlers
import sys
import tempfile
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from rankgroup._api import settings

from ..internals import harness, sync

without_a_world = pytest.mark.ranks(4, launchers=["torchrun"], init=None)


@contextlib.contextmanager
def default_group(folder, backend="rankgroup", seconds=40):
    """The backend "observed" is what a Gloo script gets from `rankgroup run --observe`. Yields this rank."""
    store, hook = sync(tempfile.mktemp(dir=folder))[0], sys.excepthook
    with mock.patch.dict(settings.overrides, {"observes": True} if backend == "observed" else {}):
        name = "rankgroup" if backend == "observed" else backend
        dist.init_process_group(name, f"file://{store}", timedelta(seconds=seconds), 4, harness.number)
        yield harness.number
        sync()
        dist.destroy_process_group()
    sys.excepthook = hook


def in_default_group(test):
    """The test's first argument is its rank. Not a fixture, since those run in pytest's own process."""

    @functools.wraps(test)
    def run(tmp_path, **arguments):
        with default_group(tmp_path) as me:
            test(me, **arguments)

    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *others])
    return run


@contextlib.contextmanager
def everyones_warnings():
    """Afterwards the list holds what all ranks have logged."""
    handler, logged = logging.handlers.BufferingHandler(100), []
    logging.getLogger("rankgroup").addHandler(handler)
    yield logged
    sync()
    logging.getLogger("rankgroup").removeHandler(handler)
    logged += [text for texts in sync([each.getMessage() for each in handler.buffer]) for text in texts]


def line_below():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno + 1}"
