"""The `ranks` marker.

    @pytest.mark.ranks(1, 3, 4, static=True)
    def test_something(): ...

runs the body on every rank of a job of each size, under every setup (1 is the single backend), as one
pytest item each. Items are sorted so that those of one setup and size share one job. Options:

    static=True     also run on 4 ranks in static mode, with `groups_for(4)` declared
    init={...}      arguments for `init`; with None the test starts without rankgroup running
    restart=True    shut down afterwards, for a test that breaks groups or makes many
    setups=[...]    instead of the whole matrix
    timeout=60      seconds until the test counts as hung

A test that takes the `job` fixture runs in pytest's process instead, and drives the job itself.
A test that takes `setup` and has no marker gets each of `setups.NATURAL`, to launch as it likes.
"""

import inspect
from typing import NamedTuple

import pytest

from . import setups
from .job import Job, RankFailure


class Placement(NamedTuple):
    setup: setups.Setup
    size: int
    static: bool

    def __str__(self):
        return f"{self.setup}-{self.size}{'-static' * self.static}"


class Pool:
    """Keeps at most one job alive."""

    def __init__(self):
        self._job = None

    def get(self, placement):
        if self._job is None:
            self._job = Job(placement.setup, placement.size)
        return self._job

    def release_unless_needed_by(self, placement):
        if self._job and (placement is None or (self._job.setup, self._job.size) != placement[:2]):
            job, self._job = self._job, None
            job.stop()


_POOL = pytest.StashKey[Pool]()


def pytest_addoption(parser):
    names = ", ".join(map(str, setups.ALL))
    parser.addoption("--setups", help=f"run only the tests of these, separated by commas: {names}")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **options): run on that many real ranks")
    config.stash[_POOL] = Pool()


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        given = [each.args[0] for each in metafunc.definition.iter_markers("parametrize")]
        if "setup" in metafunc.fixturenames and not any("setup" in names for names in given):
            metafunc.parametrize("setup", setups.NATURAL, ids=str)
        return
    chosen = marker.kwargs.get("setups", setups.DISTRIBUTED)
    placements = [
        Placement(setup, size, False) for size in marker.args for setup in ([setups.SINGLE] if size == 1 else chosen)
    ]
    if marker.kwargs.get("static"):
        placements += [Placement(setup, 4, True) for setup in chosen if setup in setups.NATURAL]
    metafunc.parametrize("placement", placements, ids=str, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if option := config.getoption("--setups"):
        wanted = option.split(",")
        if unknown := set(wanted) - set(map(str, setups.ALL)):
            raise pytest.UsageError(f"unknown setups: {sorted(unknown)}")
        config.hook.pytest_deselected(items=[item for item in items if str(_setup_of(item)) not in wanted])
        items[:] = [item for item in items if str(_setup_of(item)) in wanted]

    def place_in_run(item):
        where = _placement_of(item)
        return (-1,) if where is None else (setups.ALL.index(where.setup), where.size, repr(_init_of(item)))

    items.sort(key=place_in_run)


@pytest.fixture(autouse=True)
def placement(request):
    return getattr(request, "param", None)


@pytest.fixture
def job(request, placement):
    return request.config.stash[_POOL].get(placement)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    where = _placement_of(pyfuncitem)
    if where is None or "job" in pyfuncitem.fixturenames:
        return None
    options = pyfuncitem.get_closest_marker("ranks").kwargs
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    job = pyfuncitem.config.stash[_POOL].get(where)
    try:
        job.call(
            pyfuncitem.function,
            arguments,
            init=_init_of(pyfuncitem),
            restart=options.get("restart", False),
            timeout=options.get("timeout", 60),
        )
    except RankFailure as failure:
        raise pytest.fail.Exception(str(failure), pytrace=False) from None
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    item.config.stash[_POOL].release_unless_needed_by(nextitem and _placement_of(nextitem))


def pytest_unconfigure(config):
    config.stash[_POOL].release_unless_needed_by(None)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _placement_of(item):
    return _parameters(item).get("placement")


def _setup_of(item):
    where = _placement_of(item)
    return where.setup if where else _parameters(item).get("setup", setups.SINGLE)


def _init_of(item):
    init = item.get_closest_marker("ranks").kwargs.get("init", {})
    return {**init, "groups": setups.groups_for(4)} if _placement_of(item).static else init
