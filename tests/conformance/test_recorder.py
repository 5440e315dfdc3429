"""The flight recorder, on real jobs, through the files and the command that users see."""

import contextlib
import json
import os
import time

import psutil
import pytest
import torch

import rankgroup as rg
from rankgroup._communicator.recorder import RING

from ..internals import current, sync
from ..matrix import NATURAL
from ..oracle import rankgroup_trace

pytestmark = pytest.mark.ranks(4, init=None, launchers=NATURAL)


@contextlib.contextmanager
def tracing_failures(folder):
    os.environ["RANKGROUP_TRACE_DIR"] = str(folder)
    sync()
    yield
    sync()
    del os.environ["RANKGROUP_TRACE_DIR"]


@pytest.mark.ranks(1, 4, init=None)
def test_a_trace_holds_the_calls_and_never_the_data(tmp_path):
    rg.init()
    ranks, before = list(range(rg.world_size()))[::-1], time.time()
    rg.all_reduce({"secret": torch.full((2, 3), 1234.5), "n": 987654}, "max", group=ranks)
    rg.broadcast(["secret", torch.ones(5, dtype=torch.int8)], src=0, async_op=True).wait()
    path = rg.dump_trace(tmp_path / "new")
    text = path.read_text()
    trace = json.loads(text)
    assert (trace["format"], trace["version"], trace["rank"]) == ("rankgroup-trace", 1, rg.rank())
    assert not any(data in text for data in ("secret", "1234.5,", "987654,"))

    reduction, broadcast = trace["calls"][-2:]
    assert reduction["leaves"] == [
        {"kind": "number", "dtype": "", "shape": []},
        {"kind": "cpu", "dtype": "float32", "shape": [2, 3]},
    ]
    assert (reduction["operation"], reduction["ranks"], reduction["arguments"]["op"]) == ("all_reduce", ranks, "max")
    assert (reduction["group"], reduction["number"], reduction["file"]) == (rg.Group.world().name, 1, __file__)
    assert before - 0.01 < reduction["called"] <= reduction["began"] <= reduction["met"] <= reduction["ended"]
    assert broadcast["line"] == reduction["line"] + 1
    assert (broadcast["state"], broadcast["arguments"]) == ("completed", {"src": "0"})
    assert broadcast["leaves"] == ([] if rg.rank() else [{"kind": "cpu", "dtype": "int8", "shape": [5]}])

    for _ in range(RING + 1):
        rg.barrier(group=[rg.rank()])
    assert rg.dump_trace(tmp_path / "new") == path
    assert [call["operation"] for call in json.loads(path.read_text())["calls"]] == ["barrier"] * RING
    sync()
    assert len(list((tmp_path / "new").iterdir())) == rg.world_size()


def test_the_rank_that_the_others_wait_for_is_found(tmp_path):
    rg.init()
    for _ in range(2):
        rg.barrier(group=[3, 1])
        rg.Group([1, 3]).free()
    for _ in range(3):
        sync()
        time.sleep(0.25 if rg.rank() == 2 else 0)
        rg.all_gather(torch.ones(rg.rank()))
    rg.dump_trace(tmp_path)
    sync()
    output = rankgroup_trace(tmp_path)
    assert "do not diverge" in output
    assert "The others wait most for rank 2: " in output


def test_a_mismatch_writes_traces_that_show_it(tmp_path):
    rg.init()
    rg.barrier()
    with tracing_failures(tmp_path), pytest.raises(rg.MismatchError):
        rg.all_reduce(torch.ones(5 if rg.rank() == 1 else 4))
    output = rankgroup_trace(tmp_path)
    assert f"First divergence: call #2 on [0, 1, 2, 3] ({rg.Group.world().name})" in output
    assert "  ranks 0, 2, 3: all_reduce(float32[4], op=sum, group=[0, 1, 2, 3]) at test_recorder.py:" in output
    assert "  rank 1: all_reduce(float32[5], " in output


def test_a_timeout_gets_a_trace_from_the_absent_rank_too(tmp_path):
    rg.init(job_ranks=[4, 5, 6, 7])
    with tracing_failures(tmp_path):
        if rg.rank() == 0:
            with pytest.raises(rg.PeerTimeoutError):
                rg.barrier(group=[0, 3], timeout=0.3)
            assert len(list(tmp_path.glob("rank*.json"))) == 4
    output = rankgroup_trace(tmp_path)
    assert "  rank 4: barrier(group=[4, 7]) at test_recorder.py:" in output
    assert "  rank 7: never made it; was at " in output
    assert "The others wait most for rank 7" in output


@pytest.mark.ranks(4)
def test_the_store_listens_on_loopback_only():
    if rg.rank() == 0:
        port = current.job().hosted_store.port
        sockets = psutil.Process().net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port] == [
            "127.0.0.1"
        ]
