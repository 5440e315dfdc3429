"""What pytest loads of rankgroup in every project. It lies outside the package, since importing that imports torch."""

from __future__ import annotations

import importlib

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


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        plugin = importlib.import_module("rankgroup._testing.plugin")
        if not metafunc.config.pluginmanager.is_registered(plugin):
            metafunc.config.pluginmanager.register(plugin)
        plugin.parametrize(metafunc, marker)
