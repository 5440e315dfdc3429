"""A supervisor's child processes, each of which is one rank."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial

from .._concurrency.waiting import polled

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_END = 5.0


class Children:
    def __init__(self) -> None:
        self.running: dict[int, subprocess.Popen[bytes]] = {}  # by rank

    def start(self, rank: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """It gets a session of its own, so that its helpers can be ended with it, and it dies with this process."""
        self.running[rank] = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            start_new_session=True,
            preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL),
        )

    def collect_ended(self) -> dict[int, int]:
        """The exit status of each that has ended since the last call. It is negative for a signal."""
        ended = {}
        for rank, child in [*self.running.items()]:
            # Until it is reaped, no other process can get the id of its process group.
            if os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _signal(child, signal.SIGKILL)
                ended[rank] = self.running.pop(rank).wait()
        return ended

    def end_all(self, first: signal.Signals) -> None:
        def have_ended() -> bool:
            self.collect_ended()
            return not self.running

        for number in (first, signal.SIGKILL):
            for child in self.running.values():
                _signal(child, number)
                _signal(child, signal.SIGCONT)
            polled(have_ended, longest_sleep=0.05)(_SECONDS_TO_END)


def _signal(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)
