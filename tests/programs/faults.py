"""One rank goes wrong while another waits for it: faults.py FAULT."""

import sys
import time

import rankgroup as rg

rg.init()
rg.barrier()
if rg.rank() == 1:
    print(f"fault at {time.time()} ", flush=True)
    if sys.argv[1] == "raise":
        raise ValueError("the first cause")
    sys.exit(1)
rg.barrier()
