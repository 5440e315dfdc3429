"""Arguments as people type them, or read them from a config file."""

import itertools
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import rankgroup as rg
from rankgroup._tools.cli import main

from ..matrix import ROOT

TRACES = ROOT / "tests" / "stored" / "trace-v1"


@pytest.fixture(autouse=True)
def _shut_down():
    yield
    rg.shutdown()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    rg.barrier()
    assert rg.dump_trace("~/traces").parent == tmp_path / "home" / "traces"
    assert main(["trace", "~/traces", "--chrome=~/timeline.json"]) == 0
    assert (os.listdir(tmp_path), sorted(os.listdir(tmp_path / "home"))) == (["home"], ["timeline.json", "traces"])


@pytest.mark.parametrize("word", ["false", "False", " FALSE ", "0", "no", "off", 0])
def test_a_flag_that_says_no_is_off(word):
    rg.init(allow_pickle=word, checks=word)
    rg.init(allow_pickle=False, checks=False)  # which would raise if they differed
    with pytest.raises(TypeError, match="allow_pickle is False"):
        rg.all_gather({1})
    assert rg.all_reduce(1, async_op=word, deterministic=word) == 1
    assert rg.send_recv(2, 0, 0, async_op=word) == 2


def test_a_flag_that_says_yes_is_on_and_any_other_word_is_refused():
    with pytest.raises(ValueError, match="allow_pickle must be True or False, got 'never'"):
        rg.init(allow_pickle="never")
    rg.init(allow_pickle="True")
    assert rg.all_gather({1}, async_op="yes").wait() == [{1}]
    with pytest.raises(ValueError, match="deterministic must be True or False"):
        rg.all_reduce(1, deterministic="always")


def test_no_timeout_means_the_default_and_names_may_have_spaces():
    rg.init(" Single ", timeout=None)
    rg.init("single", timeout=600)  # which would raise if they differed
    assert rg.all_reduce(3, " MAX ") == 3


HUGE = range(10**10)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: rg.barrier(group=HUGE), rg.InvalidGroupError),
        (lambda: rg.Group(itertools.count()), rg.InvalidGroupError),
        (lambda: rg.Group(torch.zeros(1, dtype=torch.int64).expand(10**10)), rg.InvalidGroupError),
        (lambda: rg.Mesh({"dp": 10**5, "tp": 10**5}), rg.InvalidGroupError),
        (lambda: rg.Layout(HUGE, rg.Replicate()), rg.InvalidGroupError),
        (lambda: rg.init(job_ranks=HUGE), rg.InvalidGroupError),
        (lambda: rg.init(groups=[HUGE]), rg.InvalidGroupError),
        (lambda: rg.Shard(0, HUGE), ValueError),
        (lambda: rg.scatter(HUGE), ValueError),
        (lambda: rg.all_to_all(itertools.count()), ValueError),
        (lambda: rg.all_reduce_(HUGE), TypeError),
    ],
)
def test_an_endless_list_is_refused_without_being_built(call, error):
    tracemalloc.start()
    try:
        with pytest.raises(error) as caught:
            call()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(("arguments", "words"), [(["--help"], "install-horovod"), (["trace", TRACES], "divergence")])
def test_the_command_does_not_import_torch(arguments, words):
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("rankgroup"), *arguments]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert words in outcome.stdout
    assert "argparse" in imported
    assert not {"torch", "numpy"} & imported
