"""Rank 1 goes wrong while rank 0 waits for it: faults.py FAULT PHASE."""

import os
import signal
import sys
import threading
import time

import rankgroup as rg

fault, phase = sys.argv[1:]
rg.init(timeout=300)
group = [0, 1] if phase == "creation" else None  # in a job of 3, not yet made

# A forked child's ordinary exit must neither hang nor disturb the job.
if (child := os.fork()) == 0:
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
rg.barrier()

if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
    print(f"restarted, and got {rg.all_reduce(1, group=group)} ")
elif rg.rank() == 0:
    rg.barrier(group=group)
elif rg.rank() == 1:
    print(f"fault at {time.time()} ", flush=True)
    if fault == "raise":
        raise ValueError("the first cause")
    if fault == "exit":
        sys.exit(1)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()  # for the Ctrl-C
