"""The pytest plugin, in a project of somebody else's."""

import os
import signal
import subprocess
import sys

import pytest

from ..whole_jobs import run

THEIR_TESTS = """
import dataclasses, os, threading, time, unittest, warnings
import pytest, torch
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

class Inherited:
    def test_runs_on_its_own_class(self):
        assert rg.all_reduce(self.factor) == 4

class TestChild(Inherited):
    factor = 2

@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.setenv("FROM_A_FIXTURE", "1")
    monkeypatch.chdir(tmp_path)

def test_changes_things(elsewhere, monkeypatch, tmp_path):
    assert (os.environ["FROM_A_FIXTURE"], os.getcwd()) == ("1", str(tmp_path))
    monkeypatch.setattr(rg, "rank", None)
    rg.shutdown()

def test_all_skip():
    pytest.importorskip("no_such_module")

@pytest.mark.filterwarnings("error", "ignore::torch.jit.TracerWarning")
async def test_finds_them_undone(tmp_path):
    assert "FROM_A_FIXTURE" not in os.environ and os.path.exists("test_theirs.py")
    assert (tmp_path.parent / f"pid{rg.rank()}").read_text() == str(os.getpid())
    warnings.warn("exempt", torch.jit.TracerWarning)

class TestUnfit(unittest.TestCase):
    def test_it(self):
        pass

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

@pytest.fixture
def bad_teardown():
    yield
    raise OSError

@pytest.mark.ranks(1)
def test_skips(bad_teardown):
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
        "this test would run in one process",
        "3 failed, 5 passed, 3 skipped, 2 errors",
    ]:
        assert words in output, output


@pytest.mark.soak
def test_a_rank_that_hangs_ends_when_pytest_is_killed(tmp_path):
    source = """
import os, signal, time, pytest

@pytest.mark.ranks(1)
def test_gives_up():
    pytest.xfail("known")

@pytest.mark.ranks(1, timeout=None)
def test_hangs():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)
"""
    outcome = pytest_in(tmp_path, source, "--launchers", "python")
    assert outcome.status == -signal.SIGKILL
    assert "XFAIL (known)" in outcome.output


def test_a_project_that_does_not_use_it_imports_neither_it_nor_torch(tmp_path):
    source = """
import sys

def test_nothing_is_loaded():
    assert "pytest_rankgroup" in sys.modules
    assert not {"torch", "rankgroup"} & sys.modules.keys()
"""
    outcome = pytest_in(tmp_path, source)
    assert outcome.status == 0, outcome.output


@pytest.mark.soak
def test_by_default_it_takes_what_is_installed_and_a_named_launcher_must_be(tmp_path):
    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "--collect-only", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True, timeout=60)

    (tmp_path / "test_theirs.py").write_text("import pytest\n@pytest.mark.ranks(4)\ndef test_it(): pass")
    listed = collect().stdout
    assert ("[torchrun-4]" in listed, "mpi" in listed) == (True, False)
    refused = collect("--launchers", "mpirun")
    assert refused.returncode == pytest.ExitCode.USAGE_ERROR
    assert "mpirun needs mpirun, which is missing. Run: apt-get install" in refused.stdout + refused.stderr
