"""A long-lived job whose ranks run test functions on request."""

from __future__ import annotations

import contextlib
import inspect
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import pytest

from .._launching.launchers import Launcher
from .._launching.processes import Launch

_TO_START = 120
_TO_END = 30
_AFTER_A_FAILURE = 2


class RankFailure(AssertionError):
    pass


class Request(NamedTuple):
    module: str
    file: str
    qualified_name: str
    arguments: bytes
    init: Mapping[str, Any] | None
    restart: bool
    search_path: list[str]
    warning_filters: list[tuple[Any, ...]]


class Job:
    """Starts at the first call, and again after a failure: the ranks may then be out of step."""

    def __init__(self, launcher: Launcher, size: int) -> None:
        self.launcher = launcher
        self.size = size
        self._resources: contextlib.ExitStack | None = None

    def call(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        init: Mapping[str, Any] | None = None,
        restart: bool = False,
        timeout: float = 60,
    ) -> list[Any]:
        """Run `function(**arguments)` on every rank, and return the results by rank."""
        place = (function.__module__, inspect.getfile(inspect.unwrap(function)), function.__qualname__)
        request = Request(*place, _pickled(arguments or {}), init, restart, sys.path, _warning_filters())
        try:
            if self._resources is None:
                self._start()
            for connection in self._connections:
                connection.send(request)
            return self._collect(timeout)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """The ranks just return from their script, and the job must then end well."""
        if self._resources is None:
            return
        try:
            for connection in self._connections:
                connection.send(None)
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
        address = os.path.join(resources.enter_context(tempfile.TemporaryDirectory()), "socket")  # the owner's alone
        listener = resources.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        command = self.launcher.command(self.size, "-m", f"{__package__}.worker", address)
        self._launch = resources.enter_context(Launch(command, self.launcher.environment()))
        deadline = time.monotonic() + _TO_START
        arrived: dict[int, tuple[Connection[Any, Any], int]] = {}
        while len(arrived) < self.size:
            if self._launch.process.poll() is not None or time.monotonic() > deadline:
                output = self._launch.output()[-4000:]
                raise RankFailure(f"{self.launcher} did not start; `rankgroup doctor` may say why:\n{output}")
            if wait([listener], 0.1):
                connection: Connection[Any, Any] = resources.enter_context(Connection(listener.accept()[0].detach()))
                rank, pid = connection.recv()
                arrived[rank] = (connection, pid)
        self._connections, self._pids = zip(*(arrived[rank] for rank in range(self.size)), strict=True)

    def _collect(self, timeout: float) -> list[Any]:
        deadline, running = time.monotonic() + timeout, set(range(self.size))
        replies: dict[str, dict[int, Any]] = {"sync": {}, "passed": {}, "skipped": {}, "failed": {}}
        while running and (ready := wait([self._connections[r] for r in running], deadline - time.monotonic())):
            for rank in map(self._connections.index, ready):
                try:
                    kind, replies[kind][rank] = self._connections[rank].recv()
                except (EOFError, OSError):
                    kind, replies["failed"][rank] = "failed", "its process has died"
                if kind != "sync":
                    running.remove(rank)
                if kind in ("failed", "skipped"):
                    deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE)
            if len(replies["sync"]) == self.size:
                passed = [replies["sync"].pop(rank) for rank in range(self.size)]
                for connection in self._connections:
                    connection.send(passed)
        if len(replies["passed"]) == self.size:
            sys.stdout.write(self._launch.news())
            return [replies["passed"][rank] for rank in range(self.size)]
        if replies["skipped"] and not replies["failed"]:
            pytest.skip(next(iter(replies["skipped"].values())))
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


def _pickled(arguments: Mapping[str, Any]) -> bytes:
    for name, argument in arguments.items():
        try:
            pickle.dumps(argument)
        except Exception as error:
            raise RankFailure(
                f"the argument {name!r} cannot be pickled ({error}). Fixtures run in pytest's process, "
                "and the ranks get copies; make this object inside the test."
            ) from None
    return pickle.dumps(arguments)


def _warning_filters() -> list[tuple[Any, ...]]:
    """Those in force, for Python's own categories."""

    def text(pattern: Any) -> str:
        return getattr(pattern, "pattern", pattern) or ""

    return [
        (action, text(message), category, text(module), line)
        for action, message, category, module, line in warnings.filters
        if getattr(category, "__module__", "") == "builtins"
    ]
