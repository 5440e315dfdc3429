"""What tests of public behaviour need from inside the library: the plugin's own barrier, the job, and its limits."""

import contextlib
from unittest import mock

import msgspec

from rankgroup._api import current
from rankgroup._api.settings import Settings
from rankgroup._communicator.communicator import Communicator
from rankgroup._communicator.ranks import CommunicatorId
from rankgroup._communicator.repeats import plans
from rankgroup._tools import pytest_rank as harness
from rankgroup._tools.pytest_rank import sync
from rankgroup._waiting import polled

__all__ = ["current", "harness", "plans", "polled", "sync"]

USES_SHARED_MEMORY = Settings().shared_memory
LIMITS = Communicator.limits


def communicator_of(ranks, context=""):
    return current.job().communicators._shared.retained[CommunicatorId(tuple(sorted(ranks)), context)]


def current_limits():
    return Communicator.limits


@contextlib.contextmanager
def with_limits(**changes):
    """Every rank must enter it at the same point."""
    with mock.patch.object(Communicator, "limits", msgspec.structs.replace(Communicator.limits, **changes)):
        plans.clear()  # they hold what was sent under the other limits
        try:
            yield
        finally:
            plans.clear()
