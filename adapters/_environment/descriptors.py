"""Checking for free file descriptors, since Gloo hangs or aborts if it runs out while it connects."""

from __future__ import annotations

import contextlib
import os

from .signals import reraise_if_from_handler


def describe_shortage(needed: int) -> str | None:
    """None if this process can open that many more descriptors."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(needed):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            reraise_if_from_handler(error)
            return (
                f"cannot open the {needed} file descriptors that a new group needs ({error.strerror}); "
                "raise `ulimit -n`, or free groups that are no longer used"
            )
    return None
