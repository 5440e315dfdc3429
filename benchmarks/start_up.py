"""What `import rankgroup` adds to `import torch`."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

import rankgroup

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
