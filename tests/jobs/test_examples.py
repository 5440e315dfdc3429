"""The example, from copies of the package that were installed away from the checkout."""

import functools
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from ..manual import quoted
from ..matrix import LAUNCHERS, NATURAL, ROOT
from ..oracle import rankgroup_trace
from ..whole_jobs import run

EXAMPLE = ROOT / "examples" / "group_all_reduce.py"


def call(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, timeout=120, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Gives an interpreter for a way of installing. They borrow this one's torch, but not its rankgroup."""
    folder = tmp_path_factory.mktemp("installs")
    source = folder / "source"
    shutil.copytree(ROOT / "adapters", source / "adapters", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "pytest_rankgroup.py", "rankgroup_command.py", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Copy")):
        call("git", *arguments, cwd=source)
    offline = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")

    def target_of(way):
        if way != "wheel":
            return f"git+{source.as_uri()}"
        call(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_sdist('{folder}')", cwd=source)
        call(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", folder, next(folder.glob("*.tar.gz")))
        return next(folder.glob("*-cp310-abi3-*.whl"))

    @functools.cache
    def python_for(way):
        venv.create(folder / way, symlinks=True)
        packages = next((folder / way).glob("lib/*/site-packages"))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        python, compiler = folder / way / "bin" / "python", ["CC=/bin/false"] * (way == "uncompiled")
        call(
            "env", *compiler, python, "-m", "pip", "install", *offline, "--ignore-installed", target_of(way), cwd=folder
        )
        locate = "import importlib.util; print(importlib.util.find_spec('rankgroup').origin)"
        assert Path(call(python, "-c", locate, cwd=folder).strip()).parent == packages / "rankgroup"
        assert (packages / "rankgroup" / "py.typed").exists()
        assert (packages / "rankgroup" / "_transport" / "_native.abi3.so").exists() != bool(compiler)
        return python

    return python_for


def cases():
    """`make soak` runs all but one. The wheel is built from an sdist."""
    for launcher in NATURAL:
        for way, flags in [("wheel", []), ("git", ["--static"])]:
            marks = [] if (launcher, way) == ("mpirun", "wheel") else [pytest.mark.soak]
            yield pytest.param(launcher, way, flags, marks=marks, id=f"{launcher}-{way}{''.join(flags)}")


@pytest.mark.parametrize(("launcher", "way", "flags"), list(cases()), indirect=["launcher"])
def test_the_same_results_under_every_launcher(launcher, way, flags, install, tmp_path):
    outcome = run(launcher.command(4, EXAMPLE, *flags, python=install(way)), launcher.environment(), cwd=tmp_path)
    assert outcome.status == 0, outcome.output
    untagged = re.sub(r"\[[\d,]+\]<stdout>:", "", outcome.output)
    assert f"backend: {launcher.backend}\n" + quoted("group_all_reduce") in untagged


@pytest.mark.soak
@pytest.mark.shared_memory
@pytest.mark.parametrize("launcher", ["torchrun"], indirect=True)
def test_without_a_compiler_it_runs_on_the_backend_and_says_so_once(launcher, install, tmp_path):
    outcome = run(launcher.command(4, EXAMPLE, python=install("uncompiled")), launcher.environment(), cwd=tmp_path)
    assert outcome.status == 0, outcome.output
    assert quoted("group_all_reduce") in outcome.output
    assert outcome.output.count("was installed without its C extension") == 1


def test_under_plain_python(install, tmp_path):
    outcome = run(
        LAUNCHERS["python"].command(1, EXAMPLE, python=install("wheel")),
        LAUNCHERS["python"].environment(),
        cwd=tmp_path,
    )
    assert outcome[:2] == (0, "backend: single\nrank 0 holds 1: world -> 1\n")
    assert call(install("wheel").with_name("rankgroup"), "--version").startswith("rankgroup 0.")


def test_the_uneven_script_says_what_the_readme_shows():
    outcome = run(["rankgroup", "run", "-n", "2", "examples/uneven_ddp.py"], LAUNCHERS["python"].environment())
    assert outcome.status != 0
    assert all(line in outcome.output for line in quoted("uneven_ddp").splitlines()), outcome.output


@pytest.mark.parametrize("launcher", ["mpirun"], indirect=True)
def test_the_stuck_job_says_what_the_manual_shows(launcher, tmp_path):
    command = launcher.command(3, ROOT / "examples" / "stuck_job.py")
    outcome = run(command, launcher.environment(RANKGROUP_TRACE_DIR=str(tmp_path)))
    assert outcome.status != 0
    shown = quoted("stuck_job").splitlines()[1:]  # the first line depends on which call times out first
    assert len(shown) == 2
    assert all(line in outcome.output for line in ["This is a deadlock:", *shown]), outcome.output
    assert "First divergence: call #4 on " in rankgroup_trace(tmp_path)
