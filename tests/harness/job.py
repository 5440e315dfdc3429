"""A long-lived job whose ranks run test functions on request."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection, wait

from .processes import Launch

_TO_START = 90
_AFTER_A_FAILURE = 2


class RankFailure(AssertionError):
    pass


class Job:
    """Starts at the first call, and again after a failure: the ranks may then be out of step."""

    def __init__(self, setup, size):
        self.setup = setup
        self.size = size
        self._resources = None

    def call(self, function, arguments=None, *, init=None, restart=False, timeout=60):
        """Run `function(**arguments)` on every rank, and return the results by rank."""
        try:
            if self._resources is None:
                self._start()
            request = (function.__module__, function.__name__, arguments or {}, init, restart)
            for connection in self._connections:
                connection.send(request)
            return self._collect(timeout)
        except BaseException:
            self._kill()
            raise

    def stop(self):
        """The ranks just return from their script, and the job must then end well."""
        if self._resources is None:
            return
        try:
            for connection in self._connections:
                connection.send(None)
            status = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._launch.process.wait(30)
            if status != 0 or self._launch.survivors(grace=5):
                raise RankFailure(f"the job did not end cleanly (status {status}):\n{self._launch.output()[-4000:]}")
        finally:
            self._kill()

    def _start(self):
        self._resources = contextlib.ExitStack()
        address = os.path.join(self._resources.enter_context(tempfile.TemporaryDirectory()), "socket")
        listener = self._resources.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        command = self.setup.command(self.size, "-m", "tests.harness.worker", address)
        self._launch = self._resources.enter_context(Launch(command, self.setup.environment()))
        deadline = time.monotonic() + _TO_START
        arrived = {}
        while len(arrived) < self.size:
            if self._launch.process.poll() is not None or time.monotonic() > deadline:
                raise RankFailure(f"{self.setup} did not start:\n{self._launch.output()[-4000:]}")
            if wait([listener], 0.1):
                connection = self._resources.enter_context(Connection(listener.accept()[0].detach()))
                rank, pid = connection.recv()
                arrived[rank] = (connection, pid)
        self._connections, self._pids = zip(*(arrived[rank] for rank in range(self.size)), strict=True)

    def _collect(self, timeout):
        seen = len(self._launch.output())
        deadline = time.monotonic() + timeout
        running, syncing, results, failures = set(range(self.size)), {}, {}, {}
        while running and (ready := wait([self._connections[r] for r in running], deadline - time.monotonic())):
            for connection in ready:
                rank = self._connections.index(connection)
                try:
                    kind, payload = connection.recv()
                except (EOFError, OSError):
                    kind, payload = "failed", "its process has died"
                {"sync": syncing, "passed": results, "failed": failures}[kind][rank] = payload
                if kind != "sync":
                    running.remove(rank)
                if kind == "failed":
                    deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE)
            if len(syncing) == self.size:
                for connection in self._connections:
                    connection.send([syncing[rank] for rank in range(self.size)])
                syncing.clear()
        if not running and not failures:
            return [results[rank] for rank in range(self.size)]
        report = [f"---- rank {rank} ----\n{trace}" for rank, trace in failures.items()]
        if running:
            report.append(f"---- ranks {sorted(running)} did not finish; their stacks are below ----")
            self._dump_stacks(running)
        raise RankFailure("\n".join([*report, "---- output ----", self._launch.output()[seen:][-12000:]]))

    def _dump_stacks(self, ranks):
        for rank in sorted(ranks):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
            time.sleep(0.2)  # one at a time, or the dumps interleave

    def _kill(self):
        resources, self._resources = self._resources, None
        if resources is not None:
            resources.close()
