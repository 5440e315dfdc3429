"""Each rank treats SIGTERM in a way of its own. The last is inside a call of Gloo's, which no Python handler ends."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def handle(*_):
    os.write(1, f"{os.getpid()} has handled it\n".encode())
    os._exit(0)


rank = int(os.environ["RANK"])
if rank == 1:
    signal.signal(signal.SIGTERM, handle)
dist.init_process_group("gloo")
assert signal.getsignal(signal.SIGTERM) == (handle if rank == 1 else signal.SIG_DFL)
if rank == 2:
    signal.signal(signal.SIGTERM, handle)
dist.all_reduce(torch.ones(1))
if rank == 0:  # a forked child, such as a DataLoader's worker, ends as it always does
    if (child := os.fork()) == 0:
        time.sleep(60)
    os.kill(child, signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
sys.stdout.write(f"rank {rank} is {os.getpid()}\n")
dist.barrier() if rank == 3 else time.sleep(60)
