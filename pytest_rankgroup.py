"""What pytest loads of rankgroup in every project. It lies outside the package, since importing that imports torch."""

import importlib
from types import ModuleType

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankgroup").addoption(
        "--launchers",
        metavar="NAMES",
        help="for tests marked `ranks`, with commas: python, torchrun, mpirun, horovodrun-gloo, horovodrun-mpi, "
        "horovodrun (both), mpirun-torch, mpirun-horovod, or all (default: those of the first five that are installed)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*sizes, **options): run on that many processes, under each launcher")
    if config.getoption("launchers") is not None:
        _plugin(config).chosen(config)  # which refuses a wrong name once, and not for each module


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        _plugin(metafunc.config).parametrize(metafunc, marker)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") and _plugin(item.config).placement_of(item) is None:
        pytest.fail(
            "this test would run in one process: `ranks` must mark a function, a class or a module, "
            "and works neither on a unittest.TestCase, nor in pytest.param, nor through add_marker",
            pytrace=False,
        )


def _plugin(config: pytest.Config) -> ModuleType:
    plugin = importlib.import_module("rankgroup._tools.pytest_plugin")
    if not config.pluginmanager.is_registered(plugin):
        config.pluginmanager.register(plugin)
    return plugin
