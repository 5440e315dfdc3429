"""`rankgroup doctor`: running `doctor_probe.py` under each launcher, and suggesting a fix if that fails."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from .._errors import GET_HOROVOD, GET_OPEN_MPI
from .launchers import ALL, AS_ROOT, TORCHRUN, LaunchedProcess, Launcher, find_program

SUCCESS = "rankgroup works on {backend} with {size}"
STAGED = "rankgroup has staged GPU tensors"
SHARES_MEMORY = "rankgroup uses shared memory"
OBSTACLE = "rankgroup cannot use shared memory: "

_PATIENCE = 120
_PATIENCE_WITH_GPUS = 600
_MOST_RANKS = 8
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"

_CPU_ROUTES = {"shared memory": "shared memory.", "backend": "the backend and not shared memory, because {}."}
_GPU_ROUTES = {
    "nccl": "go through NCCL, if each rank has its own GPU.",
    "host": "are copied through host memory. NCCL needs the torch or MPI backend, and a GPU for each rank.",
}

_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception): .*")
_REBUILD = f"{GET_HOROVOD} --rebuild"
_FIXES = {
    "MPI support has not been built": f"{GET_OPEN_MPI} && {_REBUILD}",
    "undefined symbol": _REBUILD,
    "Framework pytorch installed with version": _REBUILD,
}
_USUAL_FIXES = {"horovod": _REBUILD, "mpi": f"{GET_OPEN_MPI} && pip install -U mpi4py"}


class Finding(msgspec.Struct, rename={"fix": "mend"}):  # users' scripts read the fix under that key
    launcher: str
    backend: str
    works: bool
    problem: str | None = None
    fix: str | None = None  # the command that fixes it; or, if it works, a setting that the user needs too
    output: str | None = None  # the end of the job's output, if it was run and failed
    gpu_route: str | None = None  # if it works: "none" (in one process), "nccl" or "host"
    cpu_route: str | None = None  # if it works: "none" (in one process), "shared memory" or "backend"
    cpu_route_reason: str | None = None  # for "backend"


class Timing(msgspec.Struct):
    """Of one float32 `all_reduce_`: the median over several rounds, in seconds."""

    size: str
    target: float  # for our time over NCCL's
    nccl: float
    checked: float
    unchecked: float


class GpuReport(msgspec.Struct):
    launcher: str
    works: bool = False
    problem: str | None = None  # why there are no results
    output: str | None = None  # the end of the job's output, if it failed
    ranks: int = 0
    gpus: int = 0
    gpu: str = ""
    nccl: str | None = None  # its version, if the tensors went through it
    failures: dict[str, str | None] = {}  # for each check, how it failed
    timings: list[Timing] = []


def run(named: Sequence[Launcher] | None, *, on_gpus: bool, as_json: bool) -> int:
    """Returns 1 if a launcher that was named, or that is installed, does not work."""
    versions = _versions()
    if not as_json:
        print(", ".join(f"{name} {number or 'not found'}" for name, number in versions.items()), end="\n\n")
    if on_gpus:
        reports = []
        for launcher in named or [TORCHRUN]:
            reports.append(_examine_gpus(launcher))
            if not as_json:
                print(_describe_gpus(reports[-1]), flush=True)
        if as_json:
            print(json.dumps({"versions": versions, "gpu": msgspec.to_builtins(reports)}, indent=2))
        return 0 if all(each.works for each in reports) else 1
    findings = []
    for launcher in named or ALL:
        findings.append(_examine(launcher))
        if not as_json:
            print(_describe(findings[-1]), flush=True)
    if as_json:
        print(json.dumps({"versions": versions, "launchers": msgspec.to_builtins(findings)}, indent=2))
    else:
        _print_routes(findings)
    return 1 if any(not each.works and (named or each.output is not None) for each in findings) else 0


def _versions() -> dict[str, str | None]:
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


def _run_probe(launcher: Launcher, size: int, seconds: float, *arguments: object) -> tuple[str | None, str]:
    """How the job has ended, unless with status 0, and its output."""
    command = launcher.command(size, "-m", f"{__package__}.doctor_probe", *arguments)
    with LaunchedProcess(command, launcher.environment()) as launch:
        status = launch.status(seconds)
        ending = f"it still ran after {seconds} s" if status is None else f"it ended with status {status}"
        return None if status == 0 else ending, launch.output()


def _examine(launcher: Launcher) -> Finding:
    subject = (launcher.name, launcher.backend)
    if lacks := launcher.lacks():
        return Finding(*subject, False, f"{' and '.join(lacks)} not found", " && ".join(dict.fromkeys(lacks.values())))
    size = 1 if launcher.backend == "single" else 2
    try:
        ending, output = _run_probe(launcher, size, _PATIENCE)
    except OSError as error:  # as from a script whose interpreter has moved
        return Finding(*subject, False, f"it cannot be started ({error})", _fix(launcher, ""), "")
    if not ending and output.count(SUCCESS.format(backend=launcher.backend, size=size)) == size:
        routes = (_gpu_route(launcher, output), *_cpu_route(launcher, output))
        return Finding(*subject, True, None, _for_root(launcher), None, *routes)
    problem = next(iter(_ERROR_LINE.findall(output)), ending or "its ranks did not give the right answer")
    return Finding(*subject, False, problem, _fix(launcher, output), output[-4000:])


def _describe(finding: Finding) -> str:
    verdict = finding.problem or ("works, but root must run this first" if finding.fix else "works")
    fix = f"\n{'':26}Run: {finding.fix}" if finding.fix else ""
    return f"{finding.launcher:17}{finding.backend:9}{verdict}{fix}"


def _print_routes(findings: Sequence[Finding]) -> None:
    launchers_by_text: dict[str, list[str]] = {}
    for each in findings:
        if each.cpu_route in _CPU_ROUTES:
            text = _CPU_ROUTES[each.cpu_route].format(each.cpu_route_reason)
            launchers_by_text.setdefault(f"ranks on this host talk through {text}", []).append(each.launcher)
    for each in findings:
        if each.gpu_route in _GPU_ROUTES:
            text = _GPU_ROUTES[each.gpu_route]
            launchers_by_text.setdefault(f"a collective's GPU tensors {text}", []).append(each.launcher)
    for text, names in launchers_by_text.items():
        print(f"\nUnder {', '.join(names)}, {text}")


def _gpu_route(launcher: Launcher, output: str) -> str:
    """The route that the job took; or on a host without a GPU, the one that it would take."""
    return "none" if launcher.backend == "single" else "host" if STAGED in output else "nccl"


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
    if is_refused and "Open MPI" in (_versions()["mpirun"] or ""):
        return f"export {' '.join(map('='.join, AS_ROOT.items()))}"
    return None


def _examine_gpus(launcher: Launcher) -> GpuReport:
    """Runs one rank on each GPU, or two ranks that share the only one."""
    if lacks := launcher.lacks():
        return GpuReport(launcher.name, problem=f"{' and '.join(lacks)} not found. Run: {' && '.join(lacks.values())}")
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if counted.returncode:
        return GpuReport(launcher.name, problem="torch cannot be imported", output=counted.stderr[-4000:])
    if not (gpus := int(counted.stdout.split()[-1])):
        return GpuReport(launcher.name, problem="torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build")
    size = 1 if launcher.backend == "single" else min(max(gpus, 2), _MOST_RANKS)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        problem, output = _run_probe(launcher, size, _PATIENCE_WITH_GPUS, launcher.name, file)
        report = msgspec.json.decode(file.read_bytes(), type=GpuReport) if file.exists() else GpuReport(launcher.name)
    report.problem = problem
    report.works = not problem and bool(report.failures) and not any(report.failures.values())
    report.output = None if report.works else output[-4000:]
    return report


def _describe_gpus(report: GpuReport) -> str:
    lines = []
    if report.failures:
        route = f"NCCL {report.nccl}" if report.nccl else "host memory" if report.ranks > 1 else "no transport"
        lines.append(f"{report.launcher}: {report.ranks} ranks on {report.gpus} x {report.gpu}, through {route}")
        lines += [f"  {name:24}{failure or 'ok'}" for name, failure in report.failures.items()]
    if report.timings:
        lines.append(f"\n  {'all_reduce_':14}{'NCCL':>12}{'ours / NCCL':>14}{'checks=False':>14}{'target':>8}")
        lines += [
            f"  {each.size:14}{each.nccl * 1e6:9.0f} us{each.checked / each.nccl:14.2f}"
            f"{each.unchecked / each.nccl:14.2f}{each.target:8g}"
            for each in report.timings
        ]
        if report.ranks > report.gpus:
            lines.append(
                "  The ranks take turns on one GPU and talk through sockets, so NCCL is far slower than usual."
            )
    if report.problem:
        lines += [f"{report.launcher}: {report.problem}", report.output or ""]
    return "\n".join(lines)
