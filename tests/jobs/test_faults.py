"""A job with a failed rank ends within 15 s, says why, and leaves nothing behind."""

import itertools
import os
import re
import signal
import time

import pytest

from rankgroup._tools.launchers import LaunchedProcess

from ..matrix import NATURAL, ROOT
from ..oracle import rankgroup_trace
from ..whole_jobs import expect, run

PROGRAM = "tests/programs/faults.py"
SIZES = {"call": 2, "creation": 3}

CAUSES = {
    "raise": "ValueError: the first cause",
    "exit": r"rank 1 called sys.exit\(1\) at faults.py:\d+",
    "kill": "SIGKILL|signal 9|status code 137|[Ee]xit code: +(137|-9)",
    "interrupt": "",  # the user knows
}

# Each fault, launcher and phase at least once; `make soak` runs the rest. On its MPI controller horovodrun is mpirun.
ROUTINE = {
    ("torchrun", "kill", "creation"),
    ("mpirun", "exit", "call"),
    ("mpirun", "interrupt", "call"),
    ("horovodrun-gloo", "raise", "call"),
}
CASES = [
    pytest.param(*case, marks=[pytest.mark.soak] * (case not in ROUTINE))
    for case in itertools.product(NATURAL, CAUSES, SIZES)
]


@pytest.mark.parametrize(("launcher", "fault", "phase"), CASES, indirect=["launcher"])
def test_the_job_ends(launcher, fault, phase, tmp_path):
    command = launcher.command(SIZES[phase], PROGRAM, fault, phase)
    with LaunchedProcess(command, launcher.environment(RANKGROUP_TRACE_DIR=str(tmp_path)), ROOT) as launch:
        since = float(expect(launch, r"fault at ([\d.]+) ")[1])
        if fault == "interrupt":
            os.killpg(launch.pid, signal.SIGINT)  # as a terminal does
        assert not launch.survivors(grace=since + 15 - time.time()), launch.output()
        assert launch.status(5) not in (0, None)
        assert re.search(CAUSES[fault], launch.output())
    if fault == "raise":
        assert len(list(tmp_path.glob("rank*.json"))) == SIZES[phase]
        assert "No trace from" not in rankgroup_trace(tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["torchrun"], indirect=True)
def test_a_torchrun_restart_succeeds(launcher):
    command = launcher.command(3, PROGRAM, "kill", "creation")
    outcome = run(command, launcher.environment(PET_MAX_RESTARTS="1"))  # torchrun's variable for --max-restarts
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("restarted, and got 2") == 2
