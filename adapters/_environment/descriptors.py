"""Making room for file descriptors, since Gloo and torch's store hang or abort if they run out."""

from __future__ import annotations

import errno
import os
import resource

from .signals import reraise_if_from_handler

_LEFT_FOR_THE_PROGRAM = 256


def make_room(needed: int, purpose: str, wanted: int = 0) -> str:
    """Raise the soft limit if that many more descriptors, and those that are only `wanted`, would come close to it.

    Returns "" if the needed ones can be opened, and otherwise the reason, to follow "rank N".
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        total = needed + len(os.listdir("/proc/self/fd"))
    except OSError as error:
        reraise_if_from_handler(error)
        total = needed + (soft if error.errno == errno.EMFILE else 0)  # otherwise /proc is closed
    if total + wanted + _LEFT_FOR_THE_PROGRAM > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * total + _LEFT_FOR_THE_PROGRAM, hard), hard))
    if total <= hard or not needed:
        return ""
    return (
        f"cannot open the {needed} file descriptors that {purpose} needs: it has {total - needed} open, and its hard "
        f"limit is {hard}; raise `ulimit -n`, or close files and free groups that are no longer used"
    )
