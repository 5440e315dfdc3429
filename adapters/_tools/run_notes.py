"""What the script's processes tell `rankgroup run`, however far below it they are. They append lines to a file."""

import contextlib
import os
import sys
import tempfile
from typing import Literal

VARIABLE = "_RANKGROUP_NOTES"

Event = Literal["joins", "starts ranks", "uses"]
"""A rank joins its job; it, or a process below it, starts another job; or any of them uses rankgroup at all."""


def note(event: Event, rank: int) -> None:
    path, _, inode = os.environ.get(VARIABLE, "").partition(" ")
    with contextlib.suppress(OSError):  # the command may have ended, and another process may have its id by now
        if str(os.stat(path).st_ino) == inode:
            with open(path, "a") as file:
                file.write(f"{rank} {event}\n")


def say(message: str) -> None:
    sys.stderr.write(f"rankgroup run: {message}\n")


class Notes:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+")  # noqa: SIM115 (it has no name, so `kill -9` leaves nothing)
        descriptor = self._file.fileno()
        self.address = f"{os.path.realpath('/proc/self')}/fd/{descriptor} {os.fstat(descriptor).st_ino}"
        self._joined: set[int] = set()
        self._are_empty = True
        self.launchers: set[int] = set()  # the ranks that have started another job, instead of joining theirs

    def read(self) -> None:
        for line in self._file.readlines():
            self._are_empty = False
            rank, event = line.strip().split(maxsplit=1)
            if event == "joins":
                self._joined.add(int(rank))
            elif event == "starts ranks" and int(rank) not in self._joined:
                self.launchers.add(int(rank))

    def say_if_unused(self) -> None:
        self.read()
        if self._are_empty:
            say(
                "no group has used rankgroup, so nothing was checked. The script has made none, or has made them in "
                "another environment's Python, or in a process that was started without PYTHONPATH."
            )
