"""Runs the tests that are marked `ranks`. Those of one launcher and size are sorted together, and share a job."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import pytest

from . import launchers
from .launchers import Launcher
from .pytest_job import RankFailure, WorkerJob
from .pytest_request import Place

_PARAMETER = "_ranks"
_OPTIONS = {"launchers", "groups", "init", "restart", "timeout"}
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
    available, allowed = chosen(metafunc.config), launchers.named(options.get("launchers", "all"))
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
    where, marker = placement_of(pyfuncitem), pyfuncitem.get_closest_marker("ranks")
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
