"""The library's errors, sorted by cause."""

from __future__ import annotations

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that rankgroup defines."""


# The job is not set up for the call.


class NotInitializedError(Error, RuntimeError):
    """This process belongs to a job that `init` has not joined, or is a forked child."""


class AlreadyInitializedError(Error, RuntimeError):
    """`init` was called again, with other arguments."""


class BackendUnavailableError(Error, RuntimeError):
    """The backend is not installed, or cannot work under this launcher."""


# The call is wrong. The group stays usable.


class InvalidGroupError(Error, ValueError):
    """The ranks do not form a group, or `src` or `dst` is outside it."""


class UndeclaredGroupError(InvalidGroupError):
    """Static mode, and the group was not declared."""


class MismatchError(Error, RuntimeError):
    """The members disagree on the call. Every one of them gets this error."""


# A peer is late or has failed. The group is broken until `Group.recover` or `shutdown`.


class PeerTimeoutError(Error, TimeoutError):
    """A peer has not arrived in time. `missing` holds the world ranks waited for."""

    def __init__(self, message: str, *, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


class DistTimeoutError(PeerTimeoutError, RuntimeError):
    """A `PeerTimeoutError` from a `dist.*` call, whose callers expect a `RuntimeError`."""


class PeerFailedError(Error, RuntimeError):
    """An awaited peer has raised, shut down or died. `ranks` holds the world ranks at fault."""

    def __init__(self, message: str, *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class GroupBrokenError(Error, RuntimeError):
    """The group was broken by an earlier timeout or failure."""


class ExcludedError(Error, RuntimeError):
    """This rank called `Group.recover` too late, and the other members have gone on without it."""


class OutOfMemoryError(Error, MemoryError):
    """This rank has no room for what a peer is sending."""


class MalformedError(Error, ValueError):
    """What a peer sent, or a file holds, is not what rankgroup writes."""
