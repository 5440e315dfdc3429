import multiprocessing
import warnings

import pytest
import torch

import rankgroup as rg

from ..internals import harness, sync
from ..matrix import STATIC
from ..natives import native_sum
from ..oracle import assert_usable

pytestmark = pytest.mark.starting

before_init = pytest.mark.ranks(4, init=None)


@pytest.mark.ranks(1, 3, 4, groups=STATIC)
def test_queries(placement):
    assert rg.is_initialized()
    assert (rg.backend(), rg.world_size()) == (placement.launcher.backend, placement.size)
    assert sorted(sync(rg.rank())) == list(range(placement.size))
    assert (rg.local_rank(), rg.local_size()) == (rg.rank(), placement.size)
    assert (rg.Group.local(), rg.Group.cross()) == (rg.Group.world(), rg.Group([rg.rank()]))
    expected = torch.device("cuda", rg.rank() % torch.cuda.device_count()) if torch.cuda.is_available() else "cpu"
    assert rg.device() == torch.device(expected)


@pytest.mark.ranks(4)
def test_the_backends_own_calls_work_on_the_world():
    assert native_sum(rg.Group.world().native, 1.0) == 4


@before_init
@pytest.mark.routine_under("torchrun", "mpirun", "horovodrun-gloo")
def test_a_launched_process_must_init():
    assert not rg.is_initialized()
    for call in (rg.rank, rg.world_size, rg.backend, rg.barrier, rg.Group.world, lambda: rg.Mesh({"dp": -1})):
        with pytest.raises(rg.NotInitializedError, match=r"rankgroup\.init\(\)"):
            call()
    mesh = rg.Mesh({"dp": 2, "tp": 2})
    rg.init(groups=mesh.groups())
    assert_usable(mesh["tp"])
    assert_usable(mesh["dp"])


@pytest.mark.ranks(1, 4, init=None)
def test_init_again(placement):
    rg.init(timeout=50, groups=[[0]])
    if rg.rank() == 0:  # alone, so these do nothing
        rg.init()
        rg.init(placement.launcher.backend, timeout=50, groups=[(0,)])
        for arguments in ({"timeout": 50}, {"checks": False}, {"backend": "mpi", "timeout": 51}):
            with pytest.raises(rg.AlreadyInitializedError, match="shutdown"):
                rg.init(**arguments)
    assert_usable()
    rg.shutdown()
    rg.shutdown()
    assert not rg.is_initialized()
    rg.init(timeout=51)
    assert_usable()


@before_init
@pytest.mark.parametrize(
    ("argument", "usual", "odd"),
    [
        ("groups", [[0, 2]], [[0, 1]]),
        ("groups", None, [[0, 9]]),
        ("checks", True, False),
        ("job_ranks", None, [4, 5, 6, 7]),
    ],
)
def test_ranks_that_disagree_on_init_all_find_out(argument, usual, odd):
    with pytest.raises(rg.MismatchError, match=rf"(?s)ranks 0, 1, 3: {argument}=.*rank 2: {argument}="):
        rg.init(**{argument: odd if harness.number == 2 else usual})
    assert not rg.is_initialized()


@pytest.mark.ranks(1, 4, init=None)
def test_init_refuses_bad_ranks():
    for arguments in ({"groups": [[0, 0]]}, {"groups": [0, 2]}, {"groups": [[0, 4]]}, {"job_ranks": [7, 8]}):
        with pytest.raises(rg.InvalidGroupError):
            rg.init(**arguments)
    rg.init(groups=[])
    assert_usable()


@before_init
def test_declarations_may_differ_in_order_and_form():
    rg.init(groups=[[0, 2], None, [3, 1]] if harness.number % 2 else [rg.Group([1, 3]), (2, 0), {0, 2}])
    assert_usable([0, 2] if rg.rank() % 2 == 0 else [1, 3])


@pytest.mark.ranks(4, init={"job_ranks": [4, 5, 6, 7]})
def test_job_ranks_change_names_only():
    assert rg.Group([2, 0]).name == "rg-b520389397114b75"
    assert rg.all_gather(rg.rank()) == [0, 1, 2, 3]


@pytest.mark.ranks(4, restart=True)
def test_ranks_that_finish_early_disturb_nobody():
    if rg.rank() < 2:
        rg.shutdown()
        return
    with pytest.raises(rg.PeerFailedError):  # so they have indeed gone
        rg.barrier()
    for _ in range(2):
        assert_usable([3, 2])
        rg.Group([3, 2]).free()
    rg.shutdown()


@pytest.mark.ranks(4, restart=True)
def test_shutdown_completes_a_dropped_call():
    if rg.rank() == 0:
        rg.all_reduce(1, group=[0, 1], async_op=True)
    sync()
    if rg.rank() == 1:
        assert rg.all_reduce(1, group=[0, 1]) == 2
    rg.shutdown()


def in_forked_child(rank):
    assert (rg.rank(), rg.is_initialized()) == (rank, True)
    with pytest.raises(rg.NotInitializedError, match="forked child"):
        rg.barrier()
    rg.shutdown()


@pytest.mark.ranks(1, 4)
def test_a_forked_child_can_ask_but_not_communicate():
    child = multiprocessing.get_context("fork").Process(target=in_forked_child, args=(rg.rank(),))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of forking with threads
        child.start()
    child.join()
    assert child.exitcode == 0
    assert_usable()
