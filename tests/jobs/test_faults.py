"""A job with a failed rank ends within 15 s, says why, and leaves nothing behind."""

import os
import re
import signal
import time

import pytest

from ..harness.processes import Launch, run
from ..harness.setups import NATURAL, TORCHRUN
from ..oracle import rankgroup_trace

PROGRAM = "tests/programs/faults.py"
SIZES = {"call": 2, "making": 3}

CAUSES = {
    "raise": "ValueError: the first cause",
    "exit": r"rank 1 called sys.exit\(1\) at faults.py:\d+",
    "kill": "SIGKILL|signal 9|status code 137|[Ee]xit code: +(137|-9)",
    "interrupt": "",  # the user knows
}


def cases():
    """Every fault under every launcher, in alternate phases; `make soak` runs the other phase of each."""
    for row, setup in enumerate(NATURAL):
        for column, fault in enumerate(CAUSES):
            for depth, phase in enumerate(SIZES):
                marks = [pytest.mark.soak] * ((row + column + depth) % 2)
                yield pytest.param(setup, fault, phase, marks=marks, id=f"{setup}-{fault}-{phase}")


@pytest.mark.parametrize(("setup", "fault", "phase"), list(cases()))
def test_the_job_ends(setup, fault, phase, tmp_path):
    command = setup.command(SIZES[phase], PROGRAM, fault, phase)
    with Launch(command, setup.environment(RANKGROUP_TRACE_DIR=str(tmp_path))) as launch:
        since = float(launch.expect(r"fault at ([\d.]+) ")[1])
        if fault == "interrupt":
            os.killpg(launch.process.pid, signal.SIGINT)  # as a terminal does
        assert not launch.survivors(grace=since + 15 - time.time()), launch.output()
        assert launch.process.wait() != 0
        assert re.search(CAUSES[fault], launch.output())
    if fault == "raise":
        assert len(list(tmp_path.glob("rank*.json"))) == SIZES[phase]
        assert "No trace from" not in rankgroup_trace(tmp_path)


@pytest.mark.parametrize("setup", [TORCHRUN], ids=str)
def test_a_torchrun_restart_succeeds(setup):
    torchrun, *arguments = setup.command(3, PROGRAM, "kill", "making")
    outcome = run([torchrun, "--max-restarts", "1", *arguments], setup.environment())
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("restarted, and got 2") == 2
