"""A long-lived job whose ranks run test functions on request."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest

from .launched_process import LaunchedProcess
from .launchers import Launcher
from .pytest_request import Place, Request, TestEnvironment

_TO_START = 120
_TO_END = 30
_AFTER_A_FAILURE = 2
_LONGEST_WAIT = 2_000_000  # about the most that poll() takes


class RankFailure(AssertionError):
    pass


class WorkerJob:
    """Starts at the first call, and again after a failure: the ranks may then be out of step."""

    def __init__(self, launcher: Launcher, size: int) -> None:
        self.launcher = launcher
        self.size = size
        self._resources: contextlib.ExitStack | None = None

    def call(
        self,
        place: Place,
        arguments: Mapping[str, Any] | None = None,
        *,
        init: Mapping[str, Any] | None = None,
        restart: bool = False,
        timeout: float | None = 60,
    ) -> list[Any]:
        """Call the function at `place` on every rank, and return the results by rank."""
        pickled, is_in_step = _pickled(arguments or {}), False
        try:
            if self._resources is None:
                self._start()
            environment = TestEnvironment.here(self.launcher.environment(), self._environment)
            self._tell(request := Request(place, pickled, init, restart, environment))
            replies = self._collect(min(timeout or _LONGEST_WAIT, _LONGEST_WAIT))
            is_in_step = self.size in (len(replies["passed"]), len(replies["skipped"]) * (not request.shuts_down))
        finally:
            if not is_in_step:
                self.kill()
        for reason in replies["xfailed"].values():
            pytest.xfail(reason)
        for reason in replies["skipped"].values():
            raise pytest.skip.Exception(reason, _use_item_location=True)
        return [replies["passed"][rank] for rank in range(self.size)]

    def stop(self) -> None:
        """Let the ranks return from their script. Raises unless the job then exits cleanly."""
        if self._resources is None:
            return
        try:
            self._tell(None)
            status = self._launch.status(_TO_END)
            if status != 0 or self._launch.survivors(grace=5):
                raise RankFailure(f"the job did not end cleanly (status {status}):\n{self._launch.output()[-4000:]}")
        finally:
            self.kill()

    def kill(self) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            resources.close()

    def _start(self) -> None:
        resources = self._resources = contextlib.ExitStack()
        address = os.path.join(resources.enter_context(tempfile.TemporaryDirectory()), "socket")  # private to this user
        listener = resources.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        command = self.launcher.command(self.size, "-m", f"{__package__}.pytest_worker", address)
        self._environment = self.launcher.environment()
        self._launch = resources.enter_context(LaunchedProcess(command, self._environment))
        deadline = time.monotonic() + _TO_START
        arrived: dict[int, tuple[Connection[Any, Any], int]] = {}
        while len(arrived) < self.size:
            if self._launch.status() is not None or time.monotonic() > deadline:
                output = self._launch.output()[-4000:]
                raise RankFailure(f"{self.launcher} did not start; `rankgroup doctor` may say why:\n{output}")
            if wait([listener], 0.1):
                connection: Connection[Any, Any] = resources.enter_context(Connection(listener.accept()[0].detach()))
                rank, pid = connection.recv()
                arrived[rank] = (connection, pid)
        self._connections, self._pids = zip(*(arrived[rank] for rank in range(self.size)), strict=True)

    def _tell(self, message: object) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):  # whatever waits for that rank next reports its death
                connection.send(message)

    def _collect(self, timeout: float) -> dict[str, dict[int, Any]]:
        """What each rank replied, by its kind. Raises if any has failed or hangs."""
        deadline, running = time.monotonic() + timeout, set(range(self.size))
        replies: dict[str, dict[int, Any]] = {"sync": {}, "passed": {}, "skipped": {}, "xfailed": {}, "failed": {}}
        while running and (ready := wait([self._connections[r] for r in running], deadline - time.monotonic())):
            for rank in map(self._connections.index, ready):
                try:
                    kind, replies[kind][rank] = self._connections[rank].recv()
                except (EOFError, OSError):
                    kind, replies["failed"][rank] = "failed", "its process has died"
                if kind != "sync":
                    running.remove(rank)
                if kind not in ("sync", "passed"):
                    deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE)
            if len(replies["sync"]) == self.size:
                self._tell([replies["sync"].pop(rank) for rank in range(self.size)])
        # If a rank has skipped or xfailed, the others may still be waiting for it. That is not a failure.
        if not replies["failed"] and (not running or replies["skipped"] or replies["xfailed"]):
            sys.stdout.write(self._launch.news())
            return replies
        report = [f"---- rank {rank} ----\n{trace}" for rank, trace in replies["failed"].items()]
        if running:
            report.append(f"---- ranks {sorted(running)} did not finish; their stacks are below ----")
            self._dump_stacks(running)
        raise RankFailure("\n".join([*report, "---- output ----", self._launch.news()[-12000:]]))

    def _dump_stacks(self, ranks: Iterable[int]) -> None:
        for rank in sorted(ranks):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
            time.sleep(0.2)  # one at a time, or the dumps interleave


def _pickled(given: Mapping[str, Any]) -> bytes:
    """Pickle a test's arguments. `monkeypatch` is replaced by a new one, so that ranks undo only their own patches."""
    arguments = {
        name: pytest.MonkeyPatch() if isinstance(each, pytest.MonkeyPatch) else each for name, each in given.items()
    }
    for name, argument in arguments.items():
        try:
            pickle.dumps(argument)
        except Exception as error:
            raise RankFailure(
                f"the argument {name!r} cannot be pickled ({error}). Fixtures run in pytest's process, "
                "and the ranks get copies; make this object inside the test."
            ) from None
    return pickle.dumps(arguments)
