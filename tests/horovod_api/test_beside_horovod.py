"""Real Horovod is the oracle: the programs of `cases` give the same results on it and on ours."""

import pytest
import torch

import rankgroup.integrations.horovod as hvd

from ..matrix import LAUNCHERS, NATURAL
from ..whole_jobs import run
from . import initialized
from .cases import CASES, assert_same

PROGRAM = ["-m", "tests.horovod_api.cases"]


@pytest.fixture(scope="session")
def horovods(tmp_path_factory):
    folder, launcher = tmp_path_factory.mktemp("horovod"), LAUNCHERS["horovodrun-mpi"]
    outcome = run(launcher.command(4, *PROGRAM, folder), launcher.environment())
    assert outcome.status == 0, outcome.output
    return folder


def load(folder, name, rank):
    return torch.load(folder / f"{name}-{rank}.pt", weights_only=False)


@pytest.mark.ranks(4, launchers=NATURAL)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.routine_under("mpirun", "horovodrun-mpi")
def test_with_the_import_changed(name, horovods):
    with initialized():
        assert_same(CASES[name](hvd), load(horovods, name, hvd.rank()))


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["torchrun"], indirect=True)
def test_unchanged_under_rankgroup_run(launcher, horovods, tmp_path):
    outcome = run(["rankgroup", "run", "-n", "4", *PROGRAM, str(tmp_path)], LAUNCHERS["python"].environment())
    assert outcome.status == 0, outcome.output
    for name in CASES:
        for rank in range(4):
            assert_same(load(tmp_path, name, rank), load(horovods, name, rank), name)


@pytest.mark.ranks(4, launchers=["horovodrun-mpi"])
def test_no_name_is_missing():
    import horovod.torch as real

    assert {name for name in dir(real) if name[0] != "_"} - {*dir(hvd)} == {"check_extension", "mpi_lib_v2"}
