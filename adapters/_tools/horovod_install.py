"""`rankgroup install-horovod`: build Horovod's source release against the installed torch."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import horovod_recipe

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_BUILD_PACKAGES = ("setuptools>=70.1",)  # which builds wheels by itself
_RUN_PACKAGES = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml")

_COMPILER_ERROR = re.compile(r"\d\)?: (fatal )?error:")


class InstallError(Exception):
    """The installation stopped; the message says why and what to do."""


def install(*, cache: Path | None = None, jobs: int | None = None, rebuild: bool = False) -> None:
    """Install Horovod into this Python, building its wheel unless the cache holds one that fits."""
    if importlib.util.find_spec("pip") is None:
        raise InstallError(f"pip is missing: {sys.executable} -m ensurepip")
    mpi = _mpi_version()
    folder = (cache or _default_cache()).resolve() / cache_key(mpi)
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    if wheel is None:
        _check_prerequisites()
    folder.mkdir(parents=True, exist_ok=True)
    if wheel is None:
        wheel = _build(folder, with_mpi=mpi is not None, jobs=jobs or min(os.cpu_count() or 1, 8))

    log = _Log(folder / "install.log")
    _say(f"Installing {wheel}")
    log.pip("install", *_RUN_PACKAGES)
    log.pip("install", "--force-reinstall", "--no-deps", str(wheel))
    log.run([sys.executable, "-c", "import horovod.torch as hvd; assert hvd.gloo_built() or hvd.mpi_built()"])
    built = horovod_recipe.variables(has_mpi=mpi is not None)
    controllers = [name for name in ("Gloo", "MPI") if built.get(f"HOROVOD_WITHOUT_{name.upper()}") != "1"]
    device = "GPUs" if horovod_recipe.is_for_gpu() else "the CPU"
    note = "" if mpi else " (no mpicxx on PATH)"
    _say(f"Horovod {VERSION} is installed, for {device}. Its controllers: {' and '.join(controllers)}{note}.")


def cache_key(mpi: str | None) -> str:
    """Name everything that the compiled extension depends on."""
    parts = (
        VERSION,
        sysconfig.get_config_var("SOABI"),
        f"torch-{_torch_version()}",
        mpi or "no-mpi",
        horovod_recipe.digest(),
    )
    return re.sub(r"[^\w.+-]+", "-", "_".join(parts))


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankgroup" / "horovod"


def _mpi_version() -> str | None:
    """The MPI that a build would link to, or None where there is none to compile against."""
    if not (shutil.which("mpicxx") and shutil.which("mpirun")):
        return None
    # Debian's run-time package brings mpicxx without the headers.
    probe = subprocess.run(["mpicxx", "-E", "-x", "c++", "-"], input=b"#include <mpi.h>", capture_output=True)
    if probe.returncode != 0:
        return None
    banner = _output_of("mpirun", "--version")
    number = re.search(r"\d+(\.\d+)+", banner)
    return f"{'openmpi' if 'Open' in banner else 'mpi'}-{number.group() if number else 'unknown'}"


def _check_prerequisites() -> None:
    missing = []
    cmake_program = horovod_recipe.users_variables().get("HOROVOD_CMAKE", "cmake")
    compiler = os.environ.get("CXX", "g++").split()[0]
    if not shutil.which(compiler):
        missing.append(f"{compiler}, a C++20 compiler: apt-get install g++")
    if not shutil.which("make"):
        missing.append("make: apt-get install make")
    cmake = re.search(r"(\d+)\.(\d+)", _output_of(cmake_program, "--version")) if shutil.which(cmake_program) else None
    if cmake is None or not (3, 13) <= (int(cmake[1]), int(cmake[2])) < (4, 0):
        found = f" (found {cmake.group()})" if cmake else ""
        missing.append(f"cmake 3, from 3.13 on{found}: pip install 'cmake<4'")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers: apt-get install python3-dev")
    if horovod_recipe.is_for_gpu() and not _torch_has_gpu_support():
        missing.append(f"a torch that is built for GPUs (found {_torch_version()}); or unset HOROVOD_GPU*")
    if missing:
        raise InstallError("building Horovod needs:\n" + "\n".join(f"  - {item}" for item in missing))


def _build(folder: Path, *, with_mpi: bool, jobs: int) -> Path:
    log = _Log(folder / "build.log")
    _say(f"Building Horovod {VERSION} for torch {_torch_version()}. This takes minutes. Log: {log.path}")
    for name, value in horovod_recipe.users_variables().items():
        _say(f"Using {name}={value}")
    log.pip("install", *_BUILD_PACKAGES, *_RUN_PACKAGES)
    with tempfile.TemporaryDirectory(prefix="rankgroup-horovod-") as scratch:
        source = _download(Path(scratch), log)
        horovod_recipe.patch(source)
        environment = {
            **horovod_recipe.variables(has_mpi=with_mpi),
            "CXXFLAGS": horovod_recipe.compiler_flags(),
            "MAKEFLAGS": f"-j{jobs}",
        }
        arguments = ("--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch, str(source))
        log.pip("wheel", *arguments, environment=environment, on_line=_progress_printer())
        built = next(Path(scratch).glob("horovod-*.whl"))
        # Two steps, so that an interrupted copy is never taken for a cached wheel.
        partial = Path(shutil.copy(built, folder / f"{os.getpid()}.partial"))
        return partial.replace(folder / built.name)


def _download(scratch: Path, log: _Log) -> Path:
    """Fetch through pip, which knows the user's index and checks the hash before it runs anything."""
    _say("Downloading the source and checking its hash")
    requirement = scratch / "requirements.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ("--no-deps", "--no-binary", "horovod", "--no-build-isolation", "--require-hashes")
    log.pip("download", *options, "--dest", str(scratch), "--requirement", str(requirement))
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _progress_printer() -> Callable[[str], None]:
    shown = -10

    def show(line: str) -> None:
        nonlocal shown
        step = re.match(r"\s*\[\s*(\d+)%\]", line)
        if step and int(step[1]) // 10 > shown // 10:
            shown = int(step[1])
            _say(f"Compiling: {shown}%")

    return show


class _Log:
    """Runs commands with their output in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_text("")

    def pip(
        self,
        *arguments: str,
        environment: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        self.run([sys.executable, "-m", "pip", *arguments], environment, on_line)

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        with (
            self.path.open("a", buffering=1) as log,
            subprocess.Popen(
                command,
                env={**os.environ, **(environment or {})},
                cwd=self.path.parent,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            print("$", *command, file=log)
            for line in process.stdout or ():
                log.write(line)
                if on_line:
                    on_line(line)
        if process.returncode != 0:
            lines = self.path.read_text().splitlines()
            # pip's own traceback is long, and would hide the compiler's errors.
            excerpt = "\n".join([line for line in lines if _COMPILER_ERROR.search(line)][:5] or lines[-20:])
            raise InstallError(f"`{' '.join(command)}` failed:\n{excerpt}\nThe whole log is {self.path}")


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def _torch_version() -> str:
    import torch  # here, so that the other subcommands start without it

    return torch.__version__


def _torch_has_gpu_support() -> bool:
    import torch

    return bool(torch.version.cuda or torch.version.hip)


def _say(message: str) -> None:
    print(message, flush=True)
