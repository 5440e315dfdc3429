"""Horovod's error class, and ours combined with it, so that an `except` for either one works."""

from ..._errors import GroupBrokenError, MismatchError, PeerFailedError, PeerTimeoutError, summarize
from .._elastic.runner import Regroup

HostsUpdatedInterrupt = Regroup


class HorovodInternalError(RuntimeError):
    """An operation has failed after it was submitted."""


class HorovodMismatchError(MismatchError, HorovodInternalError):
    pass


class HorovodTimeoutError(PeerTimeoutError, HorovodInternalError):
    pass


class HorovodPeerFailedError(PeerFailedError, HorovodInternalError):
    pass


class HorovodBrokenError(GroupBrokenError, HorovodInternalError):
    pass


def error_of(title: str, cause: BaseException) -> HorovodInternalError:
    """The error of the operation with that title, which `cause` has stopped."""
    message = f"{title} failed: {cause}"
    if isinstance(cause, PeerTimeoutError):
        return HorovodTimeoutError(message, missing=cause.missing)
    if isinstance(cause, PeerFailedError):
        return HorovodPeerFailedError(message, ranks=cause.ranks)
    if isinstance(cause, MismatchError):
        return HorovodMismatchError(message)
    if isinstance(cause, GroupBrokenError):
        return HorovodBrokenError(message)
    return HorovodInternalError(f"{title} failed: {summarize(cause)}")


def unsupported(what: str, instead: str) -> NotImplementedError:
    return NotImplementedError(f"rankgroup does not implement Horovod's {what}. {instead}")
