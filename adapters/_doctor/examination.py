"""Running two ranks under a launcher, and saying what mends it."""

from __future__ import annotations

import contextlib
import platform
import re
import subprocess
from importlib import metadata
from typing import NamedTuple

from .._launching.launchers import Launcher
from .._launching.processes import Launch
from . import probe

_PATIENCE = 120

_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception): .*")
_REBUILD = "rankgroup install-horovod --rebuild"
_MENDS = {
    "MPI support has not been built": f"apt-get install openmpi-bin libopenmpi-dev && {_REBUILD}",
    "undefined symbol": _REBUILD,
    "Framework pytorch installed with version": _REBUILD,
}
_USUAL_MENDS = {"horovod": _REBUILD, "mpi": "apt-get install openmpi-bin libopenmpi-dev && pip install -U mpi4py"}


class Finding(NamedTuple):
    launcher: str
    backend: str
    works: bool
    problem: str | None = None
    mend: str | None = None
    output: str | None = None  # the end of it


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("rankgroup", "torch", "mpi4py", "horovod"):
        found[package] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    found["mpirun"] = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        text = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, timeout=30).stdout
        found["mpirun"] = " ".join(re.findall(r"Open MPI|HYDRA|Intel|\d+\.\d[\d.]*", text)[:2]) or "unknown"
    return found


def examine(launcher: Launcher) -> Finding:
    subject = (launcher.name, launcher.backend)
    if lacks := launcher.lacks():
        return Finding(*subject, False, f"{' and '.join(lacks)} not found", " && ".join(dict.fromkeys(lacks.values())))
    size = 1 if launcher.backend == "single" else 2
    with Launch(launcher.command(size, "-m", probe.__name__), launcher.environment()) as launch:
        status, output = launch.status(_PATIENCE), launch.output()
    if status == 0 and output.count(probe.SUCCESS.format(backend=launcher.backend, size=size)) == size:
        return Finding(*subject, True)
    ending = f"it still ran after {_PATIENCE} s" if status is None else f"it ended with status {status}"
    problem = next(
        iter(_ERROR_LINE.findall(output)), ending if status != 0 else "its ranks did not give the right answer"
    )
    return Finding(*subject, False, problem, _mend(launcher, output), output[-4000:])


def _mend(launcher: Launcher, output: str) -> str:
    if advised := re.search(r"BackendUnavailableError: .*\b(?:[Rr]un|Try): (.*)", output):
        return advised[1]
    known = [mend for symptom, mend in _MENDS.items() if symptom in output]
    return known[0] if known else _USUAL_MENDS.get(launcher.backend, "pip install --force-reinstall torch")
