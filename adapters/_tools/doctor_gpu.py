"""`rankgroup doctor --gpu`: launching the checks in `doctor_gpu_probe.py`, and reporting on them."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from .launched_process import LaunchedProcess
from .launchers import Launcher

_PATIENCE = 600
_MOST_RANKS = 8
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


class Timing(msgspec.Struct):
    """Of one float32 `all_reduce_`: the median over several rounds, in seconds."""

    size: str
    target: float  # for our time over NCCL's
    nccl: float
    checked: float
    unchecked: float


class Report(msgspec.Struct):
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


def examine(launcher: Launcher) -> Report:
    """Runs one rank on each GPU, or two ranks that share the only one."""
    if lacks := launcher.lacks():
        return Report(launcher.name, problem=f"{' and '.join(lacks)} not found. Run: {' && '.join(lacks.values())}")
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if counted.returncode:
        return Report(launcher.name, problem="torch cannot be imported", output=counted.stderr[-4000:])
    if not (gpus := int(counted.stdout.split()[-1])):
        return Report(launcher.name, problem="torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build")
    size = 1 if launcher.backend == "single" else min(max(gpus, 2), _MOST_RANKS)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        command = launcher.command(size, "-m", f"{__package__}.doctor_gpu_probe", launcher.name, file)
        with LaunchedProcess(command, launcher.environment()) as launch:
            status, output = launch.status(_PATIENCE), launch.output()
        report = msgspec.json.decode(file.read_bytes(), type=Report) if file.exists() else Report(launcher.name)
    if status != 0:
        report.problem = f"it still ran after {_PATIENCE} s" if status is None else f"it ended with status {status}"
    report.works = status == 0 and bool(report.failures) and not any(report.failures.values())
    report.output = None if report.works else output[-4000:]
    return report


def describe(report: Report) -> str:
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
