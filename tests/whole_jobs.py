"""For tests that launch a program of their own."""

import re
import time
from typing import NamedTuple

from rankgroup._tools.launchers import LaunchedProcess

from .matrix import ROOT


class Outcome(NamedTuple):
    status: int
    output: str


def run(command, environment, timeout=90, cwd=ROOT):
    """Run a job to its end. It must end by itself, and leave no process behind."""
    with LaunchedProcess(command, environment, cwd) as launch:
        status = launch.status(timeout)
        assert status is not None, f"the job still ran after {timeout} s:\n{launch.output()}"
        assert not launch.survivors(grace=5), f"the job left processes behind:\n{launch.output()}"
        return Outcome(status, launch.output())


def expect(launch, pattern, timeout=90, *, has_ended=False):
    """Wait for the output to match. With `has_ended`, it may come from a process that has outlived the launcher."""
    deadline = time.monotonic() + timeout
    while True:
        ended = (launch.status() is not None and not has_ended) or time.monotonic() > deadline
        if match := re.search(pattern, launch.output()):
            return match
        assert not ended, f"{pattern!r} never appeared in:\n{launch.output()}"
        time.sleep(0.05)
