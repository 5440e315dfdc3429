"""A torch.distributed script whose last rank makes the mistake that it is given the name of."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def announce(name):
    os.write(1, f"line of {name}: {sys._getframe(1).f_lineno + 1}\n".encode())


mistake, x = sys.argv[1], torch.ones(8)
dist.init_process_group("gloo")
if mistake == "kill":  # so that the others live to report it
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for _ in range(50):
    dist.all_reduce(x)
if dist.get_rank() < dist.get_world_size() - 1:
    announce("usual")
    dist.all_reduce(x)
elif mistake == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
elif mistake != "skip":
    x = {"size": torch.ones(2), "last_dtype": x.int()}.get(mistake, x)
    op = dist.ReduceOp.MAX if mistake == "op" else dist.ReduceOp.SUM
    announce("other")
    dist.barrier() if mistake == "collective" else dist.all_reduce(x, op)
if mistake == "op":
    time.sleep(60)
dist.destroy_process_group()
