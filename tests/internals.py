"""What tests of public behaviour need from inside the library: the plugin's own barrier, the job, and its limits."""

from unittest import mock

import msgspec

from rankgroup._api import current
from rankgroup._api.settings import Settings
from rankgroup._communicator.communicator import Communicator
from rankgroup._communicator.ranks import CommunicatorId
from rankgroup._tools import pytest_rank as harness
from rankgroup._tools.pytest_rank import sync
from rankgroup._waiting import polled

__all__ = ["current", "harness", "polled", "sync"]

USES_SHARED_MEMORY = Settings().shared_memory
LIMITS = Communicator.limits


def communicator_of(ranks, context=""):
    return current.job().communicators._shared.retained[CommunicatorId(tuple(sorted(ranks)), context)]


def current_limits():
    return Communicator.limits


def with_limits(**changes):
    """A context manager. Every rank must enter it at the same point."""
    return mock.patch.object(Communicator, "limits", msgspec.structs.replace(Communicator.limits, **changes))
