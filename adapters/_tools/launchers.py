"""Each way of starting a job, the backend that must result, and a launcher while it runs."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from .._errors import GET_HOROVOD, GET_MPI4PY, GET_OPEN_MPI
from .._membership.launcher import MARKERS, SUPERVISOR
from .._waiting import Deadline, polled
from .supervisor import Supervisor

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

_DEFAULTS = {
    **AS_ROOT,
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # horovodrun hides from Open MPI that ranks outnumber cores
    # Everything stays on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

_FIXES = {"mpirun": GET_OPEN_MPI, "mpi4py": GET_MPI4PY, "horovodrun": GET_HOROVOD, "horovod": GET_HOROVOD}

# The variables of an enclosing job, as in a shell that srun has started. The jobs that we launch must not inherit them.
_OF_AN_OUTER_JOB = {*MARKERS, SUPERVISOR, "MASTER_ADDR", "MASTER_PORT"}

_MARK = "RANKGROUP_LAUNCH"
_NOISE = re.compile(r"frame #\d+: |hostname of the client socket cannot be retrieved")


@dataclass(frozen=True)
class Launcher:
    name: str
    backend: str
    prefix: str
    programs: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    is_natural: bool = True  # whether `init` picks this backend without RANKGROUP_BACKEND

    def __str__(self) -> str:
        return self.name

    def command(self, size: int, *arguments: object, python: object = sys.executable) -> list[str]:
        prefix = [word.format(size=size, python=python) for word in self.prefix.split()]
        return [*prefix, str(python), *map(str, arguments)]

    def environment(self, **extra: str) -> dict[str, str]:
        return {
            **_DEFAULTS,
            **{name: value for name, value in os.environ.items() if name not in _OF_AN_OUTER_JOB},
            "PATH": _path(),
            "RANKGROUP_BACKEND": "" if self.is_natural else self.backend,
            **extra,
        }

    def lacks(self) -> dict[str, str]:
        """What is not installed, each with the command that installs it, in the order in which to run them."""
        missing = [name for name in self.programs if find_program(name) is None]
        missing += [name for name in self.packages if importlib.util.find_spec(name) is None]
        return {name: _FIXES[name] for name in missing}


_MPIRUN = "mpirun -np {size}"

PYTHON = Launcher("python", "single", "")
TORCHRUN = Launcher("torchrun", "torch", "{python} -m rankgroup._tools.torchrun --nproc-per-node {size} --no-python")
MPIRUN = Launcher("mpirun", "mpi", _MPIRUN, ("mpirun",), ("mpi4py",))
MPIRUN_TORCH = Launcher("mpirun-torch", "torch", _MPIRUN, ("mpirun",), ("mpi4py",), is_natural=False)
MPIRUN_HOROVOD = Launcher("mpirun-horovod", "horovod", _MPIRUN, ("mpirun",), ("horovod",), is_natural=False)
HOROVODRUN_GLOO = Launcher("horovodrun-gloo", "horovod", "horovodrun --gloo -np {size}", ("horovodrun",), ("horovod",))
HOROVODRUN_MPI = Launcher(
    "horovodrun-mpi", "horovod", "horovodrun --mpi -np {size}", ("mpirun", "horovodrun"), ("horovod",)
)

ALL = [PYTHON, TORCHRUN, MPIRUN_TORCH, MPIRUN, MPIRUN_HOROVOD, HOROVODRUN_GLOO, HOROVODRUN_MPI]


def named(names: str | list[str] | tuple[str, ...]) -> list[Launcher]:
    """From a list, or from names separated by commas. Raises `ValueError`."""
    wanted = {str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)}
    groups = {"all": ALL, "horovodrun": [each for each in ALL if each.name.startswith("horovodrun")]}
    known = {each.name: [each] for each in ALL} | groups
    if unknown := wanted - known.keys():
        raise ValueError(f"no launcher is called {', '.join(map(repr, sorted(unknown)))}; there are {', '.join(known)}")
    return [each for each in ALL if any(each in known[name] for name in wanted)]


def find_program(name: str) -> str | None:
    return shutil.which(name, path=_path())


def _path() -> str:
    """This interpreter's own launchers come first, whether or not its environment is activated."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


class LaunchedProcess:
    """Collects a launcher's output, and makes sure that none of its processes is left running."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: os.PathLike[str] | None = None
    ) -> None:
        # Launchers give their children new sessions and may orphan them, but all inherit the environment.
        self._mark = secrets.token_hex(8)
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._seen = 0
        self._supervisor = Supervisor()
        self._status: dict[int, int] = {}
        self.pid = self._supervisor.start(
            0,
            command,
            {**environment, _MARK: self._mark},
            if_orphaned=signal.SIGTERM,  # so that it ends its own children
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        ).pid

    def output(self, start: int = 0) -> str:
        self._log.seek(start)
        text = self._log.read().decode(errors="replace")
        return "".join(line for line in text.splitlines(keepends=True) if not _NOISE.search(line))

    def news(self) -> str:
        """The output since the previous call of `news`."""
        text = self.output(self._seen)
        self._seen = self._log.tell()
        return text

    def status(self, seconds: float = 0) -> int | None:
        """The launcher's exit status, or None if it is still running after `seconds`."""

        def has_ended() -> bool:
            self._status |= self._supervisor.poll()
            return bool(self._status)

        polled(has_ended, longest_sleep=0.02)(seconds)
        return self._status.get(0)

    def survivors(self, grace: float = 0) -> list[psutil.Process]:
        """This launch's processes that are still running after `grace` seconds."""
        deadline = Deadline(grace)
        while (found := self._running()) and not deadline.expired:
            time.sleep(0.05)
        return found

    def __enter__(self) -> LaunchedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        if self.status() is None:  # kill by ancestry too: setting a process title erases the mark
            launcher = psutil.Process(self.pid)
            _kill([launcher, *launcher.children(recursive=True)])
        while found := self._running():
            _kill(found)
            time.sleep(0.05)
        self._supervisor.kill()
        self._log.close()

    def _running(self) -> list[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get(_MARK) == self._mark]


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
