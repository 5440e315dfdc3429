"""Running `rankgroup run`, and reading what the scripts in `tests/programs` report."""

import contextlib
import json
import re
import socket

from rankgroup._tools.launchers import LaunchedProcess

from ..matrix import PYTHON, ROOT
from ..whole_jobs import Outcome

STOCK = ("tests/programs/stock.py", "gloo")


def command(*arguments):
    return ["rankgroup", "run", *map(str, arguments)]


def reports(*outcomes):
    assert [each.status for each in outcomes] == [0] * len(outcomes), [each.output for each in outcomes]
    found = re.findall(r"report (\{.*\})", "".join(each.output for each in outcomes))
    return sorted(map(json.loads, found), key=lambda each: each["rank"])


def places(*outcomes):
    """Each rank's RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, from `STOCK`."""
    found = reports(*outcomes)
    assert all(each["checked"] and each["total"] == len(found) for each in found)
    return [each["variables"] for each in found]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(*nodes, cwd=ROOT):
    """Each node is a command, and its variables."""
    with contextlib.ExitStack() as stack:
        environments = [PYTHON.environment(**{name: str(value) for name, value in each.items()}) for _, each in nodes]
        yield [
            stack.enter_context(LaunchedProcess(node[0], each, cwd))
            for node, each in zip(nodes, environments, strict=True)
        ]


def outcomes_of(launches, timeout=90):
    statuses = [launch.status(timeout) for launch in launches]
    assert not any(launch.survivors(grace=5) for launch in launches), [launch.output() for launch in launches]
    return [Outcome(status, launch.output()) for status, launch in zip(statuses, launches, strict=True)]


def run_nodes(*nodes, **options):
    with started(*nodes, **options) as launches:
        return outcomes_of(launches)
