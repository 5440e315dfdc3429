"""For `rankgroup run --min-ranks`: `survivors.py FAULT RANK...`. Each of those ranks meets the fault in turn."""

import os
import signal
import sys
import threading
import time

import torch

import rankgroup as rg

fault, victims = sys.argv[1], [*map(int, sys.argv[2:])]
if fault == "early" and int(os.environ["RANK"]) in victims:
    sys.exit(5)
rg.init()
group, me, large = rg.Group.world(), rg.rank(), torch.empty(1 << 26)
timeout = 2 if fault.startswith(("stop", "sleep")) else None  # an exit must be noticed without one
for victim in victims:
    if me == victim:
        if fault == "raise":
            raise KeyError("no such file")
        if fault == "sleep":
            print("sleeping", flush=True)
            time.sleep(600)
        if fault == "stop-in-transfer":
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])
    try:
        while fault == "stop-in-transfer":
            rg.broadcast_(large, victim, group=group, timeout=timeout)
        rg.barrier(group=group, timeout=timeout)
    except (rg.PeerFailedError, rg.PeerTimeoutError, rg.GroupBrokenError):
        group = group.recover(timeout=timeout)
    rg.barrier(group=group)

# New groups and pairs need the store.
if me in group.ranks[:2]:
    assert rg.all_reduce(torch.ones(1), group=group.ranks[:2]) == len(group.ranks[:2])
after, before = (group.ranks[(group.rank + step) % group.size] for step in (1, -1))
assert rg.send_recv(me, after, before) == before
sys.stdout.write(f"rank {me} finished on {rg.backend()} in {list(group)}\n")
