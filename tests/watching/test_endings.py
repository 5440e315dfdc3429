"""What a job leaves at its end: the report, and traces after SIGTERM."""

import os
import re
import signal

import pytest

from ..matrix import PYTHON
from ..starting.commands import command, outcomes_of, started
from ..whole_jobs import expect, run


@pytest.mark.soak
@pytest.mark.parametrize("route", [(), ["--observe"]])
def test_the_report_covers_the_whole_job_and_is_printed_once(route):
    outcome = run(command("-n", 3, "--report", *route, "examples/slow_rank.py", 60), PYTHON.environment())
    assert outcome.status == 0, outcome.output
    verdicts = re.findall(r"Straggler: .* waiting for rank 2, .* at slow_rank.py:\d+ \(time.sleep", outcome.output)
    assert len(verdicts) == 1, outcome.output
    assert re.search(r" 60 +63.\d MB +all_reduce_ at slow_rank.py", outcome.output), outcome.output


def test_a_job_that_fails_gets_its_report_too():
    outcome = run(command("-n", 3, "--report", "tests/programs/mistakes.py", "size"), PYTHON.environment())
    assert outcome.status == 1
    assert len(re.findall(r" 50 +1.6 kB +all_reduce_ at mistakes.py", outcome.output)) == 1, outcome.output


def test_sigterm_writes_the_traces_and_then_does_what_it_would_have(tmp_path):
    options = ("-n", 4, "--observe", "--trace-dir", tmp_path)
    with started((command(*options, "tests/programs/preempted.py"), {})) as (launch,):
        pids = [int(expect(launch, rf"rank {rank} is (\d+)")[1]) for rank in range(4)]
        os.kill(launch.pid, signal.SIGTERM)
        (outcome,) = outcomes_of([launch], timeout=20)
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == [f"rank{rank}" for rank in range(4)]
    assert [outcome.output.count(f"{pid} has handled it") for pid in pids] == [0, 1, 1, 0]
    assert outcome.status == 128 + signal.SIGTERM, outcome.output


@pytest.mark.parametrize("option", ["--warn-after=0", "--warn-after=x", "--check-replicas=0", "--check-replicas=1.5"])
def test_a_bad_option_is_named(option):
    outcome = run(command(option, "examples/slow_rank.py"), PYTHON.environment())
    assert outcome.status == 2
    assert option.partition("=")[0] in outcome.output
