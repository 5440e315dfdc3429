"""Runs the tests that are marked `ranks`. Those of one launcher and size are sorted together, and share a job."""

import contextlib
import inspect
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import pytest

from . import launchers
from .launchers import LaunchedProcess, Launcher
from .pytest_rank import Place, Request, TestEnvironment
from .spawn_pickling import dumps

_PARAMETER = "_ranks"
_OPTIONS = {"launchers", "groups", "init", "restart", "timeout"}

_TO_START = 120
_TO_END = 30
_AFTER_A_FAILURE = 2
_LONGEST_WAIT = 2_000_000  # about the most that poll() takes


class RankFailure(AssertionError):
    pass


class WorkerJob:
    """Ranks that run test functions on request. They start again after a failure, which may leave them out of step."""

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
        pickled = _pickled(arguments or {})
        is_in_step = False
        try:
            if self._resources is None:
                self._start()
            environment = TestEnvironment.here(self.launcher.environment(), self._environment)
            self._tell(request := Request(place, pickled, init, restart, environment))
            replies = self._collect(min(timeout or _LONGEST_WAIT, _LONGEST_WAIT))
            have_all_skipped = len(replies["skipped"]) == self.size
            is_in_step = len(replies["passed"]) == self.size or (have_all_skipped and not request.shuts_down)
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
        command = self.launcher.command(self.size, "-m", f"{__package__}.pytest_rank", address)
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
        deadline = time.monotonic() + timeout
        running = set(range(self.size))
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
    """As for `spawn`. `monkeypatch` is replaced by a new one, so that ranks undo only their own patches."""
    arguments = {
        name: pytest.MonkeyPatch() if isinstance(each, pytest.MonkeyPatch) else each for name, each in given.items()
    }
    for name, argument in arguments.items():
        try:
            dumps(argument)
        except Exception as error:
            raise RankFailure(
                f"the argument {name!r} cannot be pickled ({error}). Fixtures run in pytest's process, "
                "and the ranks get copies; make this object inside the test."
            ) from None
    return dumps(arguments)


_JOB = pytest.StashKey[WorkerJob]()


class Placement(NamedTuple):
    launcher: Launcher
    size: int
    is_static: bool
    init: Mapping[str, Any] | None

    def __str__(self) -> str:
        return f"{self.launcher}-{self.size}" + ("-static" if self.is_static else "")


def chosen(config: pytest.Config) -> list[Launcher]:
    """The launchers in `--launchers`, which must be installed. By default, all installed ones on their own backends."""
    if (names := config.getoption("launchers")) is None:
        return [each for each in launchers.ALL if each.is_natural and not each.lacks()]
    try:
        found = launchers.named(names)
    except ValueError as error:
        raise pytest.UsageError(f"--launchers: {error}") from None
    for each in found:
        for name, fix in each.lacks().items():
            raise pytest.UsageError(f"--launchers: {each} needs {name}, which is missing. Run: {fix}")
    return found


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    sizes, options = marker.args, marker.kwargs
    if not sizes or not all(type(size) is int and size > 0 for size in sizes) or options.keys() - _OPTIONS:
        usage = f"ranks takes numbers of ranks, as in ranks(4), and the options {', '.join(sorted(_OPTIONS))}"
        pytest.fail(f"{metafunc.definition.nodeid}: {usage}; got {sizes}, {dict(options)}", pytrace=False)
    available = chosen(metafunc.config)
    allowed = launchers.named(options.get("launchers", "all"))
    init = options.get("init", {})
    modes = [(size, False, init) for size in sizes]
    if "groups" in options:
        modes.append((max(sizes), True, {**(init or {}), "groups": options["groups"]}))
    placements: list[Any] = [
        Placement(launcher, *mode)
        for mode in modes
        for launcher in available
        if (launcher.backend == "single") == (mode[0] == 1) and (mode[0] == 1 or launcher in allowed)
    ]
    none = pytest.param(None, id="no launcher", marks=pytest.mark.skip(reason="none of its launchers is chosen"))
    metafunc.fixturenames.append(_PARAMETER)
    metafunc.parametrize(_PARAMETER, placements or [none], ids=str)


def placement_of(item: pytest.Item | None) -> Placement | None:
    placement: Placement | None = getattr(getattr(item, "callspec", None), "params", {}).get(_PARAMETER)
    return placement


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def place_in_run(item: pytest.Item) -> tuple[Any, ...]:
        where = placement_of(item)
        return () if where is None else (launchers.ALL.index(where.launcher), where.size, repr(where.init))

    items.sort(key=place_in_run)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    where = placement_of(pyfuncitem)
    marker = pyfuncitem.get_closest_marker("ranks")
    if where is None or marker is None:
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}
    options = {name: marker.kwargs[name] for name in ("restart", "timeout") if name in marker.kwargs}
    # Use the item's names, not the function's own: the function may be inherited, or made by a factory.
    classes = [node.name for node in pyfuncitem.listchain() if isinstance(node, pytest.Class)]
    place = Place(pyfuncitem.module.__name__, str(pyfuncitem.path), (*classes, pyfuncitem.originalname))
    _stop_job(pyfuncitem.config, unless_for=where)  # in case the previous teardown failed before stopping it
    job = pyfuncitem.config.stash.setdefault(_JOB, WorkerJob(where.launcher, where.size))
    try:
        job.call(place, arguments, init=where.init, **options)
    except RankFailure as failure:
        raise pytest.fail.Exception(str(failure), pytrace=False) from None
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    _stop_job(item.config, unless_for=placement_of(nextitem))


def pytest_unconfigure(config: pytest.Config) -> None:
    if job := config.stash.get(_JOB, None):
        job.kill()


def _stop_job(config: pytest.Config, *, unless_for: Placement | None) -> None:
    """Stop the running job, unless it has the launcher and size of `unless_for`. At most one job runs at a time."""
    job = config.stash.get(_JOB, None)
    if job is not None and (unless_for is None or (job.launcher, job.size) != unless_for[:2]):
        del config.stash[_JOB]
        job.stop()
