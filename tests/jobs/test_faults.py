"""A job with a failed rank ends, says why, and leaves nothing behind."""

import re

import pytest

from ..harness.processes import run

CAUSES = {"raise": "ValueError: the first cause", "exit": "rank 1 has shut down"}


@pytest.mark.parametrize("fault", CAUSES)
def test_the_job_ends(setup, fault):
    outcome = run(setup.command(2, "tests/programs/faults.py", fault), setup.environment())
    assert outcome.status != 0
    assert CAUSES[fault] in outcome.output
    assert outcome.ended - float(re.search(r"fault at ([\d.]+)", outcome.output)[1]) < 15
