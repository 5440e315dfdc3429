"""This process's id, without a system call. Where the kernel guards against Spectre, one slows the code after it."""

import os

pid = os.getpid()


def _update() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_update)
