"""What `import rankgroup` adds to `import torch`, and how long a job takes to start."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rankgroup
from tests.matrix import LAUNCHERS, PYTHON
from tests.whole_jobs import run

_PROGRAM = """
from time import perf_counter as now
start = now(); import torch
middle = now(); import rankgroup
print((now() - middle) / (middle - start))
"""


def report() -> str:
    compileall.compile_dir(Path(rankgroup.__file__).parent, quiet=1)  # as installing does
    ratios = [float(subprocess.check_output([sys.executable, "-c", _PROGRAM], timeout=120)) for _ in range(7)]
    return f"import rankgroup adds {statistics.median(ratios):.1%} to import torch"


def launching() -> str:
    """A whole job of 4 ranks that makes one call. The two launchers take turns."""

    def seconds(command: list[str]) -> float:
        started = time.perf_counter()
        if (outcome := run(command, PYTHON.environment(RES_OPTIONS="attempts:0"))).status:
            raise SystemExit(outcome.output)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text("import torch.distributed as d; d.init_process_group('gloo'); d.barrier()")
        commands = ["rankgroup", "run", "-n", "4", str(script)], LAUNCHERS["torchrun"].command(4, script)
        ours, theirs = map(statistics.median, zip(*([*map(seconds, commands)] for _ in range(5)), strict=True))
    return f"a job of 4 ranks takes {ours:.1f} s under rankgroup run, which is {ours / theirs:.2f} of torchrun's time"
