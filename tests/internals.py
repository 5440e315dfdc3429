"""Reaching into the library, for the few tests that count what a call asks of its transport or change its limits."""

from unittest import mock

import msgspec

from rankgroup._api import current
from rankgroup._api.settings import Settings
from rankgroup._communicator.communicator import Communicator
from rankgroup._communicator.identity import CommunicatorId

USES_SHARED_MEMORY = Settings().shared_memory
LIMITS = Communicator.limits


def communicator_of(ranks, context=""):
    return current.job().communicators._shared.retained[CommunicatorId(tuple(sorted(ranks)), context)]


def current_limits():
    return Communicator.limits


def with_limits(**changes):
    """A context manager. Every rank must enter it at the same point."""
    return mock.patch.object(Communicator, "limits", msgspec.structs.replace(Communicator.limits, **changes))
