"""Starting a launcher, and making sure that nothing of it is left."""

import contextlib
import re
import secrets
import subprocess
import tempfile
import time
from typing import NamedTuple

import psutil

from .setups import ROOT

_MARK = "RANKGROUP_TEST_LAUNCH"
_CPP_FRAME = re.compile(r"frame #\d+: ")


class Launch:
    def __init__(self, command, environment, cwd=ROOT):
        # Launchers give their children new sessions and may orphan them, but all inherit the environment.
        self._mark = secrets.token_hex(8)
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            env={**environment, _MARK: self._mark},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def output(self):
        self._log.seek(0)
        return "".join(line for line in self._log if not _CPP_FRAME.search(line))

    def expect(self, pattern, timeout=90):
        """Wait for the output to match."""
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, self.output()):
                return match
            assert not ended, f"{pattern!r} never appeared in:\n{self.output()}"
            time.sleep(0.05)

    def survivors(self, grace=0):
        """This launch's processes that are still running after `grace` seconds."""
        deadline = time.monotonic() + grace
        while (found := self._running()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found

    def kill(self):
        while found := self._running():
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def _running(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == self._mark
        ]


class Outcome(NamedTuple):
    status: int
    output: str


def run(command, environment, timeout=90, cwd=ROOT):
    """Run a job to its end. It must end by itself, and leave no process behind."""
    with Launch(command, environment, cwd) as launch:
        try:
            status = launch.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job still ran after {timeout} s:\n{launch.output()}") from None
        assert not launch.survivors(grace=5), f"the job left processes behind:\n{launch.output()}"
        return Outcome(status, launch.output())
