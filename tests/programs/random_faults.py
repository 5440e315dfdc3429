"""Three ranks exchange checked data until one is killed or stopped: `random_faults.py RUNS`. Run n has the seed n."""

import itertools
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import traceback

import torch

import rankgroup as rg

from .checked_steps import step

SIZE, TIMEOUT = 3, 1.5


def rank_main(rank, port, seed, started, report):
    torch.set_num_threads(1)
    rg.init(rank=rank, world_size=SIZE, address=f"127.0.0.1:{port}", timeout=TIMEOUT)
    started.wait(60)
    try:
        for number in itertools.count(1000 * seed):
            step(number, rg.Group.world(), rg.Group([1, 2]))
    except rg.Error as error:
        report.send((type(error).__name__, str(error)))
    except BaseException:
        report.send(("wrong", traceback.format_exc()))
    signal.pause()  # leaving would give the other survivor a second cause


def run(seed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rng, context = random.Random(seed), multiprocessing.get_context("fork")
    victim, fault = rng.choice([1, 2]), [signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP][seed % 3]
    started, pipes = context.Barrier(SIZE + 1), [context.Pipe(duplex=False) for _ in range(SIZE)]
    ranks = [context.Process(target=rank_main, args=(r, port, seed, started, pipes[r][1])) for r in range(SIZE)]
    try:
        for each in ranks:
            each.start()
        started.wait(60)
        time.sleep(rng.uniform(0, 0.4))
        os.kill(ranks[victim].pid, fault)
        errors = [pipe.recv() if pipe.poll(30) else ("hang", "") for r, (pipe, _) in enumerate(pipes) if r != victim]
    finally:
        for each in ranks:
            each.kill()
            each.join()
    # One survivor may be waiting for the other, on another group, and then blames that one.
    assert {kind for kind, _ in errors} <= {"PeerFailedError", "PeerTimeoutError", "GroupBrokenError"}, errors
    assert any(f"rank {victim} " in message for _, message in errors), errors
    print(f"run {seed}: {fault.name} to rank {victim} gave {[kind for kind, _ in errors]} as expected", flush=True)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        run(seed)
