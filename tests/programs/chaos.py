"""Four ranks exchange checked data, and recover, while random ones are killed or stopped. Run n has the seed n.

    chaos.py FIRST RUNS [NAMESPACE NAMESPACE]

With two network namespaces, ranks 2 and 3 are in the second, and some runs cut the link instead.
"""

import contextlib
import ctypes
import dataclasses
import faulthandler
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._api import current

from .checked_steps import step

SIZE = 4
TIMEOUT = 1.5
# A healthy member may come this late: after a call's timeout and diagnosis, or after recovering the subgroup.
RECOVERY_TIMEOUT = 6.0
FAULTS = [
    "kill",
    "kill two",
    "kill, and kill in recover",
    "stop",
    "stop and kill",
    "pause",
    "interrupt",
    "lose the store",
]

NAMESPACES = sys.argv[3:]
context = multiprocessing.get_context("fork")


def enter_host(number):
    if NAMESPACES:
        with open(f"/run/netns/{NAMESPACES[number]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


def set_link(state):
    subprocess.run(["ip", "-n", NAMESPACES[1], "link", "set", "eth0", state], check=True, timeout=30)


def serve_store(ports):
    enter_host(0)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports.send(store.port)
    signal.pause()


class Interrupt(Exception):
    pass


class Rank:
    def __init__(self, number, seed, is_over, dies_in_recover):
        self.number, self.seed, self.is_over, self.dies_in_recover = number, seed, is_over, dies_in_recover
        self.is_interruptible = False
        self.groups = []

    def main(self, open_store, started, report):
        torch.set_num_threads(1)
        faulthandler.register(signal.SIGUSR2)
        signal.signal(signal.SIGUSR1, self.interrupt)
        enter_host(self.number // 2)
        rg.init(rank=self.number, world_size=SIZE, address=open_store(), timeout=30, shared_memory=self.seed % 2 == 0)
        job = current.job()
        job.settings = dataclasses.replace(job.settings, timeout=TIMEOUT)  # too short for `init` itself
        started.wait(60)
        try:
            self.work()
            ending = "finished"
        except (rg.ExcludedError, rg.GroupBrokenError) as error:
            ending = type(error).__name__
        except BaseException:
            ending = traceback.format_exc()
        report.send((ending, self.groups))

    def interrupt(self, *_):
        if self.is_interruptible:
            raise Interrupt

    def work(self):
        group, number = rg.Group.world(), 1000 * self.seed
        subgroup = rg.Group(group.ranks[1:])
        while True:
            with contextlib.suppress(rg.PeerFailedError, rg.PeerTimeoutError, rg.GroupBrokenError, Interrupt):
                try:
                    self.is_interruptible = True
                    number = rg.all_reduce(number, "max", group=group)
                    while not rg.all_reduce(self.is_over.value, "min", group=group):
                        step(number := number + 1, group, subgroup)
                    return
                finally:
                    self.is_interruptible = False
            if self.dies_in_recover:
                delay = random.Random(self.seed).uniform(0, 0.12)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            group, subgroup = group.recover(RECOVERY_TIMEOUT), None
            self.groups.append(group.ranks)
            if group.size > 2 and group.rank > 0:
                with contextlib.suppress(rg.ExcludedError):
                    subgroup = rg.Group(group.ranks[1:]).recover(RECOVERY_TIMEOUT)


def inject(fault, first, second, rng):
    """The processes `first` and `second` are the victims."""
    if fault == "cut":
        set_link("down")
    elif fault == "interrupt":
        os.kill(first.pid, signal.SIGUSR1)
    else:
        os.kill(first.pid, signal.SIGSTOP if fault.startswith(("stop", "pause")) else signal.SIGKILL)
    if fault in ("kill two", "stop and kill"):
        time.sleep(rng.choice([0, rng.uniform(0, 0.2)]))
        second.kill()
    if fault == "pause":  # it wakes during the others' call, during their recover, or after it
        time.sleep(rng.uniform(0.5, 11))
        os.kill(first.pid, signal.SIGCONT)
    if fault == "kill, and kill in recover":
        second.join(30)


def run(seed, folder):
    rng, faults = random.Random(seed), ["cut", *FAULTS] if NAMESPACES else FAULTS
    fault, (first, second) = faults[seed // 2 % len(faults)], rng.sample(range(SIZE), 2)
    has_two = fault in ("kill two", "kill, and kill in recover", "stop and kill")
    dead = set() if fault in ("pause", "interrupt", "cut") else {first, second} if has_two else {first}

    ports, port_sender = context.Pipe(duplex=False)
    server = context.Process(target=serve_store, args=(port_sender,))
    server.start()
    port = ports.recv()
    uses_file = fault.startswith("kill") and rng.random() < 0.3  # a stopped rank could hold the file's lock

    def open_store():
        if uses_file:
            return dist.FileStore(f"{folder}/{seed}", SIZE)
        return dist.TCPStore("10.77.0.1" if NAMESPACES else "127.0.0.1", port, timeout=timedelta(seconds=30))

    started, is_over = context.Barrier(SIZE + 1), context.RawValue("i", 0)
    pipes, ranks = [context.Pipe(duplex=False) for _ in range(SIZE)], []
    try:
        for number in range(SIZE):
            rank = Rank(number, seed, is_over, dies_in_recover=fault.endswith("recover") and number == second)
            ranks.append(context.Process(target=rank.main, args=(open_store, started, pipes[number][1])))
            ranks[-1].start()
        started.wait(60)
        time.sleep(rng.uniform(0, 0.5))
        if fault == "lose the store":  # and then a rank
            server.kill()
        inject(fault, ranks[first], ranks[second], rng)
        time.sleep(rng.uniform(0.05, 0.3))
        is_over.value = 1
        live = [number for number in range(SIZE) if number not in dead]
        reports = {number: pipes[number][0].recv() if pipes[number][0].poll(45) else ("hang", []) for number in live}
        check(fault, first, reports)
        if fault == "cut":  # or the far side's shutdown would wait a minute for the store
            set_link("up")
        for number in live:
            ranks[number].join(30)
            assert ranks[number].exitcode == 0, f"rank {number} shut down with the status {ranks[number].exitcode}"
    except BaseException:
        print(f"run {seed}: {fault}, with the victims {first} and {second}, has failed", flush=True)
        for each in filter(context.Process.is_alive, ranks):
            os.kill(each.pid, signal.SIGUSR2)
            time.sleep(0.2)
        raise
    finally:
        for each in [*ranks, server]:
            each.kill()
            each.join()
    print(f"run {seed}: {fault} gave {reports[min(live)]} as expected", flush=True)


def check(fault, victim, reports):
    left_out = {2: "GroupBrokenError", 3: "GroupBrokenError"} if fault == "cut" else {}
    if fault == "lose the store":
        left_out = dict.fromkeys(reports, "GroupBrokenError")
    if fault == "pause" and reports[victim][0] != "finished":
        left_out = {victim: "ExcludedError"}
    assert {number: ending for number, (ending, _) in reports.items() if ending != "finished"} == left_out, reports
    survivors = tuple(number for number in reports if number not in left_out)
    for number in survivors:
        assert reports[number][1] == reports[survivors[0]][1], reports
        assert [tuple(range(SIZE)), *reports[number][1]][-1] == survivors, reports


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
            run(seed, folder)
