"""A script in the style of torch's tutorial, which starts two ranks in each of the ways that it is given."""

import json
import os
import socket
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def worker(rank, size, port, way):
    if port:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=size)
    dist.all_reduce(total := torch.ones(1))
    try:
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN)  # Gloo notices nothing
        is_checked = False
    except RuntimeError:
        is_checked = True
    facts = {"rank": rank, "way": way, "total": total.item(), "checked": is_checked}
    os.write(1, f"report {json.dumps(facts)}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


def start(way):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if way == "subprocess":
        children = [subprocess.Popen([sys.executable, __file__, "--rank", str(rank), str(port)]) for rank in (0, 1)]
        assert [child.wait() for child in children] == [0, 0]
    elif way == "torchrun":
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *options, __file__, "--worker"], check=True)
    elif way == "wrapper":
        subprocess.run([sys.executable, __file__, "--worker"], check=True)
    else:
        mp.start_processes(worker, (2, port, way), nprocs=2, start_method=way)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        worker(int(sys.argv[2]), 2, sys.argv[3], "subprocess")
    elif sys.argv[1:2] == ["--worker"]:
        worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None, "launched")
    else:
        for way in sys.argv[1:] or ["spawn"]:
            start(way)
