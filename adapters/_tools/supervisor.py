"""Starting child processes, passing signals on to them, and ending them."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from .._waiting import Deadline

GRACE = 30.0
"""The default for the seconds between asking the children to end and killing them."""

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Supervisor:
    """The parent of some processes, which it knows by number. It does its work when `poll` is called."""

    def __init__(self, grace: float = GRACE) -> None:
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.ending_signal: int | None = None  # the first that this process has received
        self.grace_period: Deadline | None = None  # set once the children have been asked to end
        self._grace = grace
        self._caught: set[int] = set()
        self._has_forwarded = False
        self._until_sigterm: Deadline | None = None

    @property
    def is_overdue(self) -> bool:
        return self.grace_period is not None and self.grace_period.expired

    def forward_signals(self) -> None:
        """Call it before `start`. A signal that is being ignored, as under nohup, stays ignored."""
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: self._caught.add(caught))

    def start(
        self,
        number: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        if_orphaned: signal.Signals = signal.SIGKILL,
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        """The child gets the signal `if_orphaned` if this process is killed. `options` are those of `Popen`."""
        parent = os.getpid()
        prctl = ctypes.CDLL(None).prctl

        def end_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, int(if_orphaned))
            if os.getppid() != parent:
                os._exit(1)

        # In a session of its own, it gets a terminal's Ctrl-C only once, from us.
        child = subprocess.Popen(
            command, env=environment, start_new_session=True, preexec_fn=end_with_parent, **options
        )
        self.running[number] = child
        return child

    def poll(self) -> dict[int, int]:
        """The exit status of each child that has ended since the last call. It is negative for a signal."""
        while self._caught:
            self._forward(self._caught.pop())
        if self._until_sigterm and self._until_sigterm.expired:
            self._ask_to_end(signal.SIGTERM)
        if self.is_overdue:
            self._send(signal.SIGKILL)
        ended = {}
        for number, child in [*self.running.items()]:
            # It is not reaped yet, so no other process can get the id of its process group.
            if result := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._has_failed(result):
                    _kill_group(child)  # its forked workers would keep its connections open
                ended[number] = self.running.pop(number).wait()
        return ended

    def terminate(self) -> None:
        """Ask the children to end, unless a signal already has. A second one could interrupt their checkpoints."""
        if self.grace_period is not None:
            return
        if self._has_forwarded:  # schedulers also announce preemption with SIGUSR1, so those get their grace first
            self._until_sigterm = Deadline(self._grace)
            self.grace_period = Deadline(2 * self._grace)
        else:
            self._ask_to_end(signal.SIGTERM)

    def send_to(self, child: int, number: int) -> None:
        if child in self.running:
            os.kill(self.running[child].pid, number)

    def kill(self) -> None:
        while self.running:
            _, child = self.running.popitem()
            _kill_group(child)
            child.wait()

    def _forward(self, number: int) -> None:
        self._has_forwarded = True
        if number in _ENDING:
            self.ending_signal = self.ending_signal or number
            self._ask_to_end(number)
        else:
            self._send(number)

    def _ask_to_end(self, number: int) -> None:
        self.grace_period = self.grace_period or Deadline(self._grace)
        self._until_sigterm = None
        self._send(number)
        self._send(signal.SIGCONT)

    def _send(self, number: int) -> None:
        """Not to the process groups: a DataLoader whose worker is killed raises in the middle of the checkpoint."""
        for child in self.running.values():
            os.kill(child.pid, number)

    def _has_failed(self, result: os.waitid_result) -> bool:
        """A program that handles a scheduler's signal may exit with any status, and leave an upload running."""
        return result.si_code != os.CLD_EXITED or (result.si_status != 0 and not self._has_forwarded)


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def explain_status(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
