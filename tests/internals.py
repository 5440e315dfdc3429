"""Reaching into the library, for the few tests that count what a call asks of its transport."""

from rankgroup._api import current
from rankgroup._communicator.identity import CommunicatorId


def communicator_of(ranks, context=""):
    return current.job().communicators._shared.retained[CommunicatorId(tuple(sorted(ranks)), context)]
