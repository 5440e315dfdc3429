"""Supervising a launcher: collecting its output, and making sure that none of its processes is left running."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

import psutil

from .._waiting import polled
from .supervisor import Supervisor

_MARK = "RANKGROUP_LAUNCH"
_NOISE = re.compile(r"frame #\d+: |hostname of the client socket cannot be retrieved")


class LaunchedProcess:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: os.PathLike[str] | None = None
    ) -> None:
        # Launchers give their children new sessions and may orphan them, but all inherit the environment.
        self._mark = secrets.token_hex(8)
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._seen = 0
        self._supervisor, self._status = Supervisor(), dict[int, int]()
        self.pid = self._supervisor.start(
            0,
            command,
            {**environment, _MARK: self._mark},
            if_orphaned=signal.SIGTERM,  # so that it ends its own children
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        ).pid

    def output(self, start: int = 0) -> str:
        self._log.seek(start)
        text = self._log.read().decode(errors="replace")
        return "".join(line for line in text.splitlines(keepends=True) if not _NOISE.search(line))

    def news(self) -> str:
        """The output since the previous call of `news`."""
        text, self._seen = self.output(self._seen), self._log.tell()
        return text

    def status(self, seconds: float = 0) -> int | None:
        """The launcher's exit status, or None if it is still running after `seconds`."""

        def has_ended() -> bool:
            self._status |= self._supervisor.poll()
            return bool(self._status)

        polled(has_ended, longest_sleep=0.02)(seconds)
        return self._status.get(0)

    def survivors(self, grace: float = 0) -> list[psutil.Process]:
        """This launch's processes that are still running after `grace` seconds."""
        deadline = time.monotonic() + grace
        while (found := self._running()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found

    def __enter__(self) -> LaunchedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        if self.status() is None:  # kill by ancestry too: setting a process title erases the mark
            launcher = psutil.Process(self.pid)
            _kill([launcher, *launcher.children(recursive=True)])
        while found := self._running():
            _kill(found)
            time.sleep(0.05)
        self._supervisor.kill()
        self._log.close()

    def _running(self) -> list[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get(_MARK) == self._mark]


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
