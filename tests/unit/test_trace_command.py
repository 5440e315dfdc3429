"""`rankgroup trace`, on the stored traces of examples/stuck_job.py."""

import json
import shutil

import pytest

from rankgroup._tools.cli import main

from ..manual import quoted
from ..matrix import ROOT
from ..oracle import rankgroup_trace

STORED = ROOT / "tests" / "stored" / "trace-v1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "traces")


def edit(folder, rank, change):
    path = next(folder.glob(f"rank{rank}-*"))
    trace = json.loads(path.read_text())
    change(trace)
    path.write_text(json.dumps(trace))


def test_version_1_opens_and_reads_as_the_manual_shows():
    assert rankgroup_trace(STORED) == quoted("trace")


def test_bad_files_are_named_and_the_rest_are_read(folder, capsys):
    good = next(folder.glob("rank2-*"))
    text = good.read_text()
    good.write_text(text[:500])
    others = {
        "empty.json": ("", "empty"),
        "config.json": ('{"lr": 0.1}', "not a rankgroup trace"),
        "model.pt": ("PK\x03\x04", "not a rankgroup trace"),
        "deep.json": ('{"a":' + "[" * 100_000, "damaged"),
        "future.json": (text.replace('"version": 1', '"version": 2'), "needs a newer rankgroup"),
        "state.json": (text.replace('"running"', "7"), "$.calls[7].state"),
        "rank.json": (text.replace('"rank": 2', '"rank": 5'), "ranks do not fit"),
        "time.json": (text.replace('"met": null', '"met": NaN'), "not times"),
    }
    for name, (content, _) in others.items():
        (folder / name).write_text(content)
    output = rankgroup_trace(folder)
    skipped = dict(line.removeprefix("Skipped ").split(": ", 1) for line in capsys.readouterr().err.splitlines())
    assert "cut short" in skipped.pop(good.name)
    assert skipped.keys() == others.keys()
    assert all(reason in skipped[name] for name, (_, reason) in others.items()), skipped
    assert "No trace from rank 2." in output
    assert "First divergence: call #4 on [0, 1, 2]" in output
    assert "  rank 2: no trace" in output


def test_a_ring_that_has_moved_on_is_no_divergence(folder):
    for rank in range(3):
        edit(folder, rank, lambda trace, rank=rank: trace.update(calls=trace["calls"][2 * rank : -1]))
    assert "do not diverge" in rankgroup_trace(folder)


def test_calls_that_completed_unchecked_but_differ_are_one(folder):
    edit(folder, 0, lambda trace: trace["calls"][2]["arguments"].update(value="00000000"))
    output = rankgroup_trace(folder)
    assert "First divergence: call #2 on [0, 1, 2]" in output
    assert "completed (structure 00000000)" in output


def test_clocks_need_not_agree(folder):
    def skew(trace):
        trace["written"] += 1000
        for call in trace["calls"]:
            call.update({key: call[key] + 1000 for key in ("called", "began", "met", "ended") if call[key]})

    edit(folder, 0, skew)
    assert rankgroup_trace(folder) == rankgroup_trace(STORED)


def test_the_timeline(tmp_path):
    rankgroup_trace(STORED, "--chrome", tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    processes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert [name.split(" on ")[0] for name in processes] == ["rank 0", "rank 1", "rank 2"]
    calls = [event for event in events if "state" in event["args"]]
    assert len(calls) == 21
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 for event in calls)
    stuck = [(event["name"], round(event["dur"] / 1e6)) for event in calls if event["args"]["state"] != "completed"]
    assert stuck == [("all_reduce", 2), ("all_reduce", 2), ("barrier", 2)]


@pytest.mark.parametrize(("name", "reason"), [(".", "no trace in"), ("nowhere", "is not a folder")])
def test_nothing_to_read(name, reason, tmp_path, capsys):
    assert main(["trace", str(tmp_path / name)]) == 1
    assert reason in capsys.readouterr().err
