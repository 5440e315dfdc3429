"""Where the time of a 4-byte all_reduce_ goes: `mpirun -np 2 python -m benchmarks.sampling`."""

import signal
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import torch

import rankgroup as rg

CALLS = 20_000

files: Counter[str] = Counter()


def sample(_: int, frame: FrameType) -> None:
    if frame.f_lasti <= 4:  # a signal is seen on entering a function, so the time was its caller's
        frame = frame.f_back
    files["/".join(Path(frame.f_code.co_filename).parts[-2:])] += 1


rg.init()
x = rg.all_reduce_(torch.zeros(1))
signal.signal(signal.SIGALRM, sample)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
started = time.perf_counter()
for _ in range(CALLS):
    rg.all_reduce_(x)
signal.setitimer(signal.ITIMER_REAL, 0)
if rg.rank() == 0:
    print(f"{(time.perf_counter() - started) / CALLS * 1e6:.0f} µs a call")
    for file, count in files.most_common():
        print(f"{count / files.total():4.0%} {file}")
