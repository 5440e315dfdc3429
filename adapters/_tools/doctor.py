"""Running two ranks under a launcher, and suggesting a fix if that fails."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
from importlib import metadata
from typing import NamedTuple

from .._errors import GET_HOROVOD, GET_OPEN_MPI
from .launched_process import LaunchedProcess
from .launchers import AS_ROOT, Launcher, find_program

SUCCESS = "rankgroup works on {backend} with {size}"
STAGED = "rankgroup has staged GPU tensors"
SHARES_MEMORY = "rankgroup uses shared memory"
OBSTACLE = "rankgroup cannot use shared memory: "

_PATIENCE = 120

_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception): .*")
_REBUILD = f"{GET_HOROVOD} --rebuild"
_FIXES = {
    "MPI support has not been built": f"{GET_OPEN_MPI} && {_REBUILD}",
    "undefined symbol": _REBUILD,
    "Framework pytorch installed with version": _REBUILD,
}
_USUAL_FIXES = {"horovod": _REBUILD, "mpi": f"{GET_OPEN_MPI} && pip install -U mpi4py"}


class Finding(NamedTuple):
    launcher: str
    backend: str
    works: bool
    problem: str | None = None
    fix: str | None = None  # the command that fixes it; or, if it works, a setting that the user needs too
    output: str | None = None  # the end of the job's output, if it was run and failed
    gpu_route: str | None = None  # if it works: "none" (in one process), "nccl" or "host"
    cpu_route: str | None = None  # if it works: "none" (in one process), "shared memory" or "backend"
    cpu_route_reason: str | None = None  # for "backend"


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("rankgroup", "torch", "mpi4py", "horovod"):
        found[package] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    found["mpirun"] = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [find_program("mpirun") or "mpirun", "--version"]
        text = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        found["mpirun"] = " ".join(re.findall(r"Open MPI|HYDRA|Intel|\d+\.\d[\d.]*", text)[:2]) or "unknown"
    return found


def examine(launcher: Launcher) -> Finding:
    subject = (launcher.name, launcher.backend)
    if lacks := launcher.lacks():
        return Finding(*subject, False, f"{' and '.join(lacks)} not found", " && ".join(dict.fromkeys(lacks.values())))
    size = 1 if launcher.backend == "single" else 2
    try:
        with LaunchedProcess(
            launcher.command(size, "-m", f"{__package__}.doctor_probe"), launcher.environment()
        ) as launch:
            status, output = launch.status(_PATIENCE), launch.output()
    except OSError as error:  # as from a script whose interpreter has moved
        return Finding(*subject, False, f"it cannot be started ({error})", _fix(launcher, ""), "")
    if status == 0 and output.count(SUCCESS.format(backend=launcher.backend, size=size)) == size:
        routes = (_gpu_route(launcher, output), *_cpu_route(launcher, output))
        return Finding(*subject, True, None, _for_root(launcher), None, *routes)
    ending = f"it still ran after {_PATIENCE} s" if status is None else f"it ended with status {status}"
    problem = next(
        iter(_ERROR_LINE.findall(output)), ending if status != 0 else "its ranks did not give the right answer"
    )
    return Finding(*subject, False, problem, _fix(launcher, output), output[-4000:])


def _gpu_route(launcher: Launcher, output: str) -> str:
    """The route that the job took; or on a host without a GPU, the one that it would take."""
    return {"single": "none", "torch": "host" if STAGED in output else "nccl"}.get(launcher.backend, "host")


def _cpu_route(launcher: Launcher, output: str) -> tuple[str, str | None]:
    if launcher.backend == "single" or SHARES_MEMORY in output:
        return "none" if launcher.backend == "single" else "shared memory", None
    return "backend", min(re.findall(f"{OBSTACLE}(.*?);", output), default="the ranks seem to be on different hosts")


def _fix(launcher: Launcher, output: str) -> str:
    if advised := re.search(r"BackendUnavailableError: .*\b(?:[Rr]un|Try): (.*)", output):
        return advised[1]
    known = [fix for symptom, fix in _FIXES.items() if symptom in output]
    to_see_why = f"rankgroup doctor --json --launchers {launcher}"
    return known[0] if known else _USUAL_FIXES.get(launcher.backend, to_see_why)


def _for_root(launcher: Launcher) -> str | None:
    """The `export` that Open MPI's mpirun needs to run as root, if it is missing. horovodrun needs none."""
    is_refused = launcher.prefix.startswith("mpirun") and os.geteuid() == 0 and AS_ROOT.keys() - os.environ.keys()
    if is_refused and "Open MPI" in (versions()["mpirun"] or ""):
        return f"export {' '.join(map('='.join, AS_ROOT.items()))}"
    return None
