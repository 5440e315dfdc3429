"""The route of GPU calls, on which the stock backend moves the data. Here that is Gloo, as under `--observe`."""

import contextlib
import re
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg

from ..internals import current, polled, sync
from ..matrix import PYTHON
from ..oracle import assert_same, rankgroup_trace
from ..resources import segments
from ..whole_jobs import run
from . import calls
from .worlds import default_group, everyones_warnings, line_below, without_a_world

SHORT = timedelta(seconds=2)


def histories():
    return [*current.job().communicators.observer._histories.values()]


@without_a_world
def test_a_correct_program_is_recorded_and_confirmed_and_nothing_else(tmp_path):
    with default_group(tmp_path, "observed"), everyones_warnings() as logged:
        assert_same(calls.less_common_calls(), calls.expected_of_less_common_calls())
        calls.check_any_source()
        with pytest.raises((RuntimeError, ValueError)) if dist.get_rank() == 0 else contextlib.nullcontext():
            dist.get_rank() or calls.all_gather_single(torch.ones(3), torch.ones(2))  # refused, so it does not count
        for _ in range(1200):
            dist.broadcast(x := torch.ones(1), 0)
        storage = weakref.ref(x.untyped_storage())
        del x
        for _ in range(4):  # Gloo's workers keep their last calls
            dist.barrier()
        assert polled(lambda: storage() is None)(30)
        (world,) = [each for each in histories() if len(each.ranks) == 4]
        assert polled(lambda: set(world._confirmed.values()) == {world.count} and len(world._calls) <= 1024)(30)
        assert (segments(), current.job().communicators.current()) == ([], [])
        rg.dump_trace(tmp_path / "traces")
    assert logged == []
    assert "First divergence" not in rankgroup_trace(tmp_path / "traces")


@without_a_world
def test_a_late_rank_is_named_before_the_backend_times_out(tmp_path):
    with default_group(tmp_path, "observed") as me:
        group = dist.new_group(timeout=SHORT)
        with everyones_warnings() as logged:
            dist.all_reduce(torch.ones(1), group=group)
            if me != 2:
                with pytest.raises(RuntimeError):  # noqa: PT012
                    line = line_below()
                    dist.all_reduce(torch.ones(1), group=group)
            line = sync(line if me != 2 else None)[0]
        (text,) = logged
        assert re.search(rf"all_reduce_ #2 on \[0, 1, 2, 3\], at {line}, has waited .* timeout is 2 s", text)
        assert re.search(r": rank 2 is outside rankgroup, at \w+.py:\d+\. Have every member", text)


@without_a_world
@pytest.mark.parametrize("kind", ["groups", "messages"])
def test_a_deadlock_is_named(kind, tmp_path):
    with default_group(tmp_path, "observed") as me:
        groups, x = [dist.new_group([0, 1], timeout=SHORT) for _ in range(2)], torch.ones(1)
        with everyones_warnings() as logged, pytest.raises(RuntimeError) if me < 2 else contextlib.nullcontext():
            line = line_below()
            me < 2 and (dist.all_reduce(x, group=groups[me]) if kind == "groups" else dist.recv(x, 1 - me, groups[0]))
        assert logged
        for text in logged:
            assert "This is a deadlock" in text
            assert (
                len(re.findall(rf"rank [01] waits for rank [01] in (?:all_reduce_|recv) #1 .*, at {line}", text)) == 2
            )


@without_a_world
def test_strict_checks_come_before_the_launch(tmp_path):
    with default_group(tmp_path, "observed") as me:
        rg.init(checks="strict")
        with pytest.raises(rg.MismatchError, match=r"rank 0: all_reduce_\(value=float32\[1\], op=sum"):
            dist.all_reduce(torch.ones(1 + bool(me)))
        dist.all_reduce(x := torch.ones(1))
        assert x == 4


def mistake(name, *options):
    command = ["rankgroup", "run", "--observe", "-n", "3", *options, "tests/programs/mistakes.py", name]
    status, output = run(command, PYTHON.environment())
    assert status != 0, output
    return output, dict(re.findall(r"^line of (\w+): (\d+)$", output, re.M))


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("size", "value"),  # Gloo aborts
        ("last_dtype", "value"),  # Gloo notices nothing
        pytest.param("op", "op", marks=pytest.mark.soak),
        pytest.param("collective", "the collective", marks=pytest.mark.soak),  # Gloo hangs
    ],
)
def test_a_mismatch_ends_the_job_with_each_ranks_line(name, problem, tmp_path):
    output, lines = mistake(name, f"--trace-dir={tmp_path}")
    assert output.count(f"rankgroup: call #51 on [0, 1, 2]: the members disagree on {problem}.") == 1, output
    assert re.search(
        rf"ranks 0, 1: all_reduce_\(value=float32\[8\], op=sum, .*, at mistakes.py:{lines['usual']}", output
    )
    assert re.search(rf"rank 2: .*, at mistakes.py:{lines['other']}", output)
    if name != "last_dtype":  # there a rank may have ended before any knows of it
        assert "First divergence: call #51" in rankgroup_trace(tmp_path)


def test_a_skipped_call_is_named():
    output, lines = mistake("skip")
    assert re.search(
        rf"all_reduce_ #51 on \[0, 1, 2\], at mistakes.py:{lines['usual']}, .*: rank 2 has left the group "
        r"after call #50, all_reduce_, at mistakes.py:\d+",
        output,
    ), output


@pytest.mark.soak
def test_a_killed_rank_is_named_at_the_call_that_waits_for_it():
    output, lines = mistake("kill")
    assert re.search(
        rf"all_reduce_ #51 on .*, at mistakes.py:{lines['usual']}, .*: rank 2 was ended by signal 9", output
    ), output
