"""The pytest plugin, in a project of somebody else's."""

import os
import subprocess
import sys

import pytest

from ..whole_jobs import run

THEIR_TESTS = """
import dataclasses, os, threading, time, warnings
import pytest
import rankgroup as rg

pytestmark = pytest.mark.ranks(2)

@dataclasses.dataclass
class Config:
    factor: int

@pytest.fixture
def lock():
    return threading.Lock()

@pytest.mark.parametrize("config", [Config(3)], ids=["three"])
def test_arguments(config, tmp_path):
    assert isinstance(config, Config)
    assert rg.all_reduce(config.factor) == 6
    (tmp_path.parent / f"pid{rg.rank()}").write_text(str(os.getpid()))

class TestInAClass:
    def test_shares_the_job(self, tmp_path):
        assert (tmp_path.parent / f"pid{rg.rank()}").read_text() == str(os.getpid())

def test_unpicklable(lock):
    pass

@pytest.mark.ranks(2, timeout=0.5)
def test_hangs():
    if rg.rank() == 1:
        time.sleep(600)

@pytest.mark.filterwarnings("error")
def test_fails():
    if rg.rank() == 0:
        warnings.warn("an error here")
    assert rg.rank() + 5 == 5

@pytest.mark.ranks(1)
def test_skips():
    pytest.skip("not today")

@pytest.mark.ranks(2, launchers=["torchrun"])
def test_elsewhere():
    pass
"""


def pytest_in(folder, source, *arguments):
    (folder / "test_theirs.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-vrs", f"--basetemp={folder / 'temporary'}", *arguments]
    return run(command, os.environ, cwd=folder)


@pytest.mark.parametrize("launcher", ["mpirun"], indirect=True)
def test_each_outcome_is_its_own_item_and_no_process_is_left(launcher, tmp_path):
    output = pytest_in(tmp_path, THEIR_TESTS, "--launchers", f"python,{launcher}").output
    for words in [
        "test_arguments[mpirun-2-three] PASSED",
        "TestInAClass::test_shares_the_job[mpirun-2] PASSED",
        "the argument 'lock' cannot be pickled",
        "ranks [1] did not finish",
        "in test_hangs",
        "UserWarning: an error here",
        "assert (1 + 5) == 5",
        "not today",
        "none of its launchers is chosen",
        "3 failed, 2 passed, 2 skipped",
    ]:
        assert words in output, output


def test_a_project_that_does_not_use_it_imports_neither_it_nor_torch(tmp_path):
    source = """
import sys

def test_nothing_is_loaded():
    assert "pytest_rankgroup" in sys.modules
    assert not {"torch", "rankgroup"} & sys.modules.keys()
"""
    outcome = pytest_in(tmp_path, source)
    assert outcome.status == 0, outcome.output


def test_by_default_it_takes_what_is_installed_and_a_named_launcher_must_be(tmp_path):
    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "--collect-only", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True, timeout=60)

    (tmp_path / "test_theirs.py").write_text("import pytest\n@pytest.mark.ranks(4)\ndef test_it(): pass")
    listed = collect().stdout
    assert ("[torchrun-4]" in listed, "mpi" in listed) == (True, False)
    refused = collect("--launchers", "mpirun")
    assert refused.returncode != 0
    assert "mpirun needs mpirun, which is missing. Run: apt-get install" in refused.stdout + refused.stderr
