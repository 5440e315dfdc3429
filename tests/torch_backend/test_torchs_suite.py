"""torch's own `distributed_test`, from the installed wheel: what passes on Gloo must pass on rankgroup."""

import re

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run

# These assert Gloo's own name or wording. Each must get as far as that assertion.
GLOOS_OWN = {
    r"test_(isend|send_recv(_any_source|_with_tag)?)_(autograd|torch)_profiler": "Scalars are not equal",
    r"test_barrier_timeout_\w+|test_monitored_barrier_\w+": 'does not match "barrier #\\d+ on .* timed out after',
}


def outcomes(backend):
    status, output = run(PYTHON.command(1, "-m", "tests.programs.torchs_suite", backend), PYTHON.environment(), 1200)
    assert status == 0, output
    return dict(re.findall(r"^(test_\w+) (passed|skipped|failed.*)$", output, re.M))


def asserts_gloos_own(name, outcome):
    return any(re.fullmatch(test, name) and re.search(words, outcome) for test, words in GLOOS_OWN.items())


@pytest.fixture(scope="module")
def passing():
    return [name for name, outcome in outcomes("gloo").items() if outcome == "passed"]


@pytest.mark.soak
@pytest.mark.parametrize("route", ["rankgroup", "observed"])
def test_what_passes_on_gloo_passes(route, passing):
    ours = outcomes(route)
    others = {name: ours[name] for name in passing if ours[name] != "passed"}
    print(f"{len(passing)} pass on Gloo, and {len(passing) - len(others)} of them here")
    assert len(passing) > 80
    excused = [name for name in others if route == "rankgroup" and asserts_gloos_own(name, others[name])]
    assert {name: outcome for name, outcome in others.items() if name not in excused} == {}
