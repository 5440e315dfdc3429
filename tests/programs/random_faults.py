"""Three ranks exchange checked data until one is killed or stopped: `random_faults.py RUNS`. Run n has the seed n."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback

import torch

import rankgroup as rg

SIZE, TIMEOUT = 3, 1.5


def step(number, group):
    """Every element differs from what the same buffers held before, so half a value cannot pass."""
    rng, me = random.Random(number), rg.rank()
    base = torch.arange(rng.choice([1, 30_000, 500_000]), dtype=torch.float64) + number
    match rng.randrange(6):
        case 0:
            assert torch.equal(rg.all_reduce_(base + me), 3 * base + 3)
        case 1:
            assert torch.equal(rg.all_gather(base + me, dim=0), torch.cat([base, base + 1, base + 2]))
        case 2:
            assert torch.equal(rg.broadcast_(base + me, number % SIZE), base + number % SIZE)
        case 3:
            received = rg.all_to_all([base + me + peer for peer in range(SIZE)])
            assert torch.equal(torch.stack(received), base + me + torch.arange(SIZE)[:, None])
        case 4:
            assert torch.equal(rg.send_recv(base + me, (me + 1) % SIZE, (me - 1) % SIZE), base + (me - 1) % SIZE)
        case 5 if me in group.ranks:
            assert torch.equal(rg.all_reduce(base, group=group), 2 * base)
            group.free()


def rank_main(rank, path, seed, started, report):
    torch.set_num_threads(1)
    rg.init(rank=rank, world_size=SIZE, address=torch.distributed.FileStore(path, SIZE), timeout=TIMEOUT)
    started.wait(60)
    try:
        for number in itertools.count(1000 * seed):
            step(number, rg.Group([1, 2]))
    except rg.Error as error:
        report.send((type(error).__name__, str(error)))
    except BaseException:
        report.send(("wrong", traceback.format_exc()))
    signal.pause()  # leaving would give the other survivor a second cause


def run(seed, path):
    rng, context = random.Random(seed), multiprocessing.get_context("fork")
    victim, fault = rng.choice([1, 2]), [signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP][seed % 3]
    started, pipes = context.Barrier(SIZE + 1), [context.Pipe(duplex=False) for _ in range(SIZE)]
    ranks = [context.Process(target=rank_main, args=(r, path, seed, started, pipes[r][1])) for r in range(SIZE)]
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
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1])):
            run(seed, f"{folder}/{seed}")
