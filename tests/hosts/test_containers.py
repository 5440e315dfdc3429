"""Ranks of one host that are isolated from each other in the ways that containers are."""

import contextlib

import pytest

from rankgroup._tools.launchers import PYTHON, LaunchedProcess

from ..matrix import ROOT

pytestmark = pytest.mark.two_hosts

PROGRAM = """
import os, subprocess, sys, torch, rankgroup as rg
from tests.internals import communicator_of

rank, address, change = sys.argv[1:]
subprocess.run(change, shell=True, check=True)
rg.init(rank=rank, world_size=2, address=address, timeout=60)
total = rg.all_reduce(torch.ones(1 << 20)).unique().tolist()
print("result:", total, communicator_of([0, 1]).connection.shared_memory is not None, flush=True)
if rg.rank() == 1:
    os._exit(0)
try:
    rg.barrier()
except rg.PeerFailedError as error:
    print("lost:", error.ranks, flush=True)
os._exit(0)
"""

# What `unshare` separates, what each rank does once it has imported torch, and whether they can share memory.
CASES = {
    "a tiny /dev/shm": ("--mount", "mount -t tmpfs -o size=4k none /dev/shm", True),
    "no /dev/shm": ("--mount", "mount -t tmpfs none /dev", True),
    "a closed /proc": ("--mount", "mount -t tmpfs none /proc", True),
    "PID namespaces": ("--pid --fork --kill-child --mount-proc", "true", True),
    "IPC namespaces": ("--ipc", "true", True),
    "host names": ("--uts", "hostname box$PPID", False),
}


@pytest.mark.parametrize("case", CASES)
def test_they_agree_on_a_route_and_notice_when_one_has_gone(case):
    options, change, shares = CASES[case]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            command = PYTHON.command(1, "-c", PROGRAM, rank, "10.77.0.1:29400", change)
            environment = PYTHON.environment(RANKGROUP_SHARED_MEMORY="", GLOO_SOCKET_IFNAME="lo")
            launch = LaunchedProcess(["on", "node-a", "unshare", *options.split(), *command], environment, ROOT)
            ranks.append(stack.enter_context(launch))
        statuses, outputs = zip(*[(each.status(90), each.output()) for each in ranks], strict=True)
    assert statuses == (0, 0), outputs
    assert all(f"result: [2.0] {shares}" in output for output in outputs), outputs
    assert "lost: (1,)" in outputs[0]
