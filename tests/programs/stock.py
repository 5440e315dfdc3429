"""A torch.distributed script that knows nothing of rankgroup: `stock.py BACKEND [OPTION]`."""

import atexit
import json
import os
import pickle
import sys
import threading

import torch
import torch.distributed as dist
from torch.distributed import init_process_group


class DefinedInMain:
    pass


def attempt(call):
    try:
        call()
    except RuntimeError as error:
        os.write(1, f"caught: {error}\n".encode())
        return False
    return True


def go_wrong(rank):
    if rank == 0:
        attempt(lambda: dist.all_reduce(torch.ones(1)))
        attempt(dist.barrier)
        sys.exit(7)
    attempt(lambda: dist.all_reduce(torch.ones(1)))
    threading.Event().wait()


def report(facts):
    pickle.dumps(DefinedInMain())  # `__main__` is still this module
    if not facts:
        return
    dist.barrier()
    dist.destroy_process_group()
    os.write(1, f"report {json.dumps(facts)}\n".encode())


if __name__ == "__main__":
    assert os.path.samefile(sys.argv[0], __file__)
    assert os.path.samefile(sys.path[0], "." if __spec__ else os.path.dirname(__file__))
    variables = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if "--raise" in sys.argv and variables[0] == 1:
        raise KeyError("no such file")
    atexit.register(report, facts := {})
    if "--own-port" in sys.argv:
        os.environ["MASTER_PORT"] = sys.argv[-1]
    init_process_group(sys.argv[1])
    rank, total = dist.get_rank(), torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    if "--go-wrong" in sys.argv:
        go_wrong(rank)
    checked = not attempt(lambda: dist.all_reduce(torch.ones(1 + rank)))
    facts |= {"backend": dist.get_backend(), "total": total.item(), "checked": checked, "arguments": sys.argv[1:]}
    facts.update(rank=rank, variables=variables)
