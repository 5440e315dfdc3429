"""Running `programs/elastic_training.py`, and reading what it says."""

import json
import re

import pytest

from ..layouts import FSDP_RUNS_ON_CPU
from ..matrix import PYTHON
from ..starting.commands import command
from ..whole_jobs import run

PROGRAM = "tests/programs/elastic_training.py"


def skip_if_torch_cannot(kind):
    if kind.startswith("fsdp") and not FSDP_RUNS_ON_CPU:
        pytest.skip("this version of torch cannot run FSDP2 on a CPU")


def train(options, kind, folder, *events, **variables):
    skip_if_torch_cannot(kind)
    return run(command(*options.split(), PROGRAM, kind, folder, *events), PYTHON.environment(**variables), timeout=150)


def said(kind, output):
    return [*map(json.loads, re.findall(rf"{kind} (\{{.*\}})", output))]


def changes(output):
    return re.findall(r"rankgroup run: (.*Going on .*)", output)


def assert_matches(outcome, size, ranks=None):
    """Each rank has compared its model, and how often each sample was used, with those of one process."""
    assert outcome.status == 0, outcome.output
    found = sorted((each["rank"], each["size"]) for each in said("matches", outcome.output))
    assert found == [(rank, size) for rank in ranks or range(size)], outcome.output
