"""The library's errors, sorted by cause, its logger, and the phrases that their messages share."""

import json
import logging
from collections.abc import Iterable
from typing import Any

import msgspec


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


# The install commands that errors and `rankgroup doctor` suggest.
GET_OPEN_MPI = "apt-get install openmpi-bin libopenmpi-dev"
GET_MPI4PY = "pip install mpi4py"
GET_HOROVOD = "rankgroup install-horovod"


log = logging.getLogger("rankgroup")


class OutputError(ValueError, RuntimeError):
    """For an output that does not fit the result. Gloo raises a `RuntimeError` there."""


def name_the_call(refusal: Exception, call: str) -> None:
    """Prefix the error's message with the call's name. Other classes may not build it from `args`, so skip them."""
    if type(refusal) in (TypeError, ValueError, OverflowError, OutputError) or isinstance(refusal, Error):
        refusal.args = (f"{call}: {refusal}",)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 3`."""
    listed = list(ranks)
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {show_group(listed)[1:-1]}"


def show_group(ranks: Iterable[int]) -> str:
    """A rank list for a message. The middle of a long one is left out."""
    words = [str(rank) for rank in ranks]
    if len(words) > 16:
        words[8:-4] = [f"... {len(words) - 12} more ..."]
    return f"[{', '.join(words)}]"


def printable(text: str) -> str:
    """For text from a job, such as a file's name, which must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def summarize(error: BaseException) -> str:
    """An exception in one bounded line, for telling other ranks."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {' '.join(text.split())[:1000]}".removesuffix(": ")


def read_json(text: str | bytes, expected: Any, what: str) -> Any:
    """JSON from a peer or a file, checked against the type that it should have."""
    try:
        value = json.loads(text)  # unlike msgspec's parser, it reads NaN and infinities
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{what} is not valid JSON ({error})") from None
    return convert(value, expected, what)


def convert(value: Any, expected: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise MalformedError(f"{what} is malformed ({error})") from None
