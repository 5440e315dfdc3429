"""Ranks that multiprocessing starts: `children.py CASE START_METHOD SIZE [ARGUMENT]`."""

import contextlib
import multiprocessing
import os
import resource
import runpy
import socket
import sys
import threading
import warnings

import torch.distributed as dist
import torch.multiprocessing as mp

import rankgroup as rg

CASE, METHOD, SIZE, ARGUMENT = sys.argv[1], sys.argv[2], int(sys.argv[3]), "".join(sys.argv[4:])


def say(*words):
    os.write(1, " ".join(map(str, words)).replace("\n", " ").encode() + b"\n")


def report(rank):
    say(f"rank {rank}: size {rg.world_size()}, sum {rg.all_reduce(1)}, {rg.backend()}")


def join(rank, address, **options):
    rg.init(**{"rank": rank, "world_size": SIZE, "address": address, "timeout": 60, **options})


def by_environment(rank, address):
    host, port = address.split(":")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(SIZE), MASTER_ADDR=host, MASTER_PORT=port)
    rg.init()
    report(rank)


def by_store(rank, address):
    stores = dist.FileStore(ARGUMENT, -1), dist.TCPStore("127.0.0.1", int(address.split(":")[1]), SIZE, rank == 0)
    for store in (*stores, stores[0]):
        join(rank, store)
        report(rank)
        rg.shutdown()


def against_the_environment(rank, address):
    os.environ.update(RANK="7", WORLD_SIZE="many", RANKGROUP_BACKEND="mpi", TORCHELASTIC_USE_AGENT_STORE="True")
    join(str(rank), f" TCP://{address.replace('127.0.0.1', 'LocalHost')} ", world_size=f"{SIZE} ")
    rg.init()
    assert (rg.local_rank(), rg.local_size()) == (rank, SIZE)
    assert (rg.Group.local(), rg.Group.cross()) == (rg.Group.world(), rg.Group([rank]))
    dist.barrier()
    report(rank)


def bare(rank, address):
    if ARGUMENT == "in a pod":
        os.environ.update(RANK="0", WORLD_SIZE="1")
    rg.init()
    report(rank)


def world_after_init(rank, address):
    with warnings.catch_warnings(record=True):
        rg.init()
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=SIZE)
    report(rank)
    report(rank)
    dist.barrier()
    dist.destroy_process_group()


def single_on_purpose(rank, address):
    rg.init("single")
    world_after_init(rank, address)


def world_before_init(rank, address):
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=SIZE)
    try:
        join(0, address, world_size=1)
    except ValueError as error:
        say(error)
    join(rank, address)
    assert (rg.local_size(), rg.Group.cross()) == (SIZE, rg.Group([rank]))
    report(rank)
    rg.shutdown()
    dist.barrier()
    dist.destroy_process_group()


def sizes_differ(rank, address):
    try:
        join(rank, address, world_size=SIZE + rank)
    except rg.MismatchError as error:
        say(error)


def first_rank_ends_early(rank, address):
    join(rank, address)
    if rank:
        try:
            rg.barrier()
        except rg.PeerFailedError:  # so rank 0's function has returned
            say(f"rank {rank}: sum {rg.all_reduce(1, group=range(1, SIZE))}")


def thread_outlives_the_function(rank, address):
    def later():
        threading.main_thread().join()
        report(rank)

    join(rank, address)
    threading.Thread(target=later).start()


def one_fails(rank, address):
    join(rank, address)
    if rank == 1:
        raise KeyError("no such batch")
    try:
        rg.barrier()
    except rg.PeerFailedError as error:
        say(error)


def few_descriptors(rank, address):
    soft = len(os.listdir("/proc/self/fd")) + 4
    hard = soft + 30 if ARGUMENT == "hard" and rank == 0 else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    try:
        join(rank, address)
        report(rank)
    except rg.BackendUnavailableError as error:
        say(error)


def example(rank, address):
    join(rank, address)
    sys.argv[1:] = []
    runpy.run_module("examples.group_all_reduce")


def soak(rank, address):
    from tests.jobs.test_soak import rounds

    join(rank, address, timeout=300)
    counts = rounds(range(int(ARGUMENT)), limits=contextlib.nullcontext)
    if rank == 0:
        say("{} operations, {} mismatches, {} frees".format(*counts))


def rank_main(rank, address):
    warnings.simplefilter("always", UserWarning)
    globals()[CASE](rank, address)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    if ARGUMENT == "after the parent's init":
        rg.init()
    if ARGUMENT == "plain":  # without torch's wrapper, which ends every rank when one fails
        children = [
            multiprocessing.get_context(METHOD).Process(target=rank_main, args=(r, address)) for r in range(SIZE)
        ]
        for step in ("start", "join"):
            for child in children:
                getattr(child, step)()
        say("exit codes", *(child.exitcode for child in children))
    elif ARGUMENT == "in an except block":
        try:
            raise OSError("the parent has handled this")
        except OSError:
            mp.start_processes(rank_main, (address,), SIZE, start_method=METHOD)
    else:
        mp.start_processes(rank_main, (address,), SIZE, start_method=METHOD)
