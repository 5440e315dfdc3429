"""A peer that is killed or stopped at any moment gives an error that names it, and never a wrong value."""

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run

pytestmark = pytest.mark.shared_memory


@pytest.mark.parametrize("runs", [2, pytest.param(300, marks=pytest.mark.soak)])
def test_at_random_moments(runs):
    outcome = run(PYTHON.command(1, "-m", "tests.programs.random_faults", runs), PYTHON.environment(), 30 + 10 * runs)
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(" as expected") == runs
