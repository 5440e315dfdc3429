"""Going on across two hosts, after a rank is lost or the link is cut."""

import re

import pytest

from ..matrix import LAUNCHERS, PYTHON
from ..whole_jobs import run
from .network import ADDRESSES, namespace_of, spread

pytestmark = pytest.mark.two_hosts


@pytest.mark.parametrize("runs", [4, pytest.param(48, marks=pytest.mark.soak)])
def test_chaos(runs):
    command = PYTHON.command(1, "-m", "tests.programs.chaos", 0, runs, *map(namespace_of, ADDRESSES))
    outcome = run(command, PYTHON.environment(), 60 + 20 * runs)
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(" as expected") == runs


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_supervisors_on_two_hosts_outlive_rank_0(name):
    launcher, program = spread(LAUNCHERS[name]), ("tests/programs/survivors.py", "kill", 0, 3)
    outcome = run(launcher.command(4, "-m", "rankgroup", "run", "--min-ranks", 2, *program), launcher.environment())
    assert outcome.status == 0, outcome.output
    assert sorted(re.findall(r"rank (\d) finished on torch in \[1, 2\]", outcome.output)) == ["1", "2"]
