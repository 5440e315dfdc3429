import time

import numpy as np
import pytest
import torch

import rankgroup as rg

from ..internals import sync
from ..matrix import NATURAL, STATIC
from ..natives import members_of, native_sum
from ..oracle import assert_same, assert_usable, my_groups

pytestmark = [pytest.mark.ranks(4), pytest.mark.starting, pytest.mark.basic]
afresh = pytest.mark.ranks(4, restart=True)

BAD_GROUPS = [[], [0, 0, 1], [0, 9], [-1, 0], [0.0, 1.0], [False, True], "01", 0, [[0, 1]], {0: 1}, [None], object()]
BAD_GROUPS += [torch.tensor([0.0]), torch.tensor([False]), np.array([[0, 1]]), np.array(0)]


def test_every_form_of_a_rank_list():
    forms = [[2, 0], (2, 0), range(2, -1, -2), np.array([2, 0], np.uint8), torch.tensor([2, 0]), rg.Group([2, 0])]
    forms.append([np.int64(2), torch.tensor(0)])
    for form in forms:
        assert rg.all_gather(rg.rank(), group=form) == ([2, 0] if rg.rank() in (0, 2) else None)
    assert rg.all_gather(rg.rank(), group={2, 0}) == ([0, 2] if rg.rank() in (0, 2) else None)
    assert rg.all_gather(rg.rank(), group=forms[rg.rank()]) == ([2, 0] if rg.rank() in (0, 2) else None)


@pytest.mark.ranks(1, 3, 4, groups=STATIC)
def test_bad_groups_never_reach_the_backend():
    if rg.rank() == 0:  # alone, so nothing can have been sent
        for group in BAD_GROUPS:
            with pytest.raises(rg.InvalidGroupError, match=r"^all_reduce"):
                rg.all_reduce(1, group=group)
    assert_usable()


def test_what_a_group_knows():
    group = rg.Group([3, 1, 2])
    assert (group.ranks, group.size) == ((3, 1, 2), 3)
    assert (group.rank, group.is_member) == ([None, 1, 2, 0][rg.rank()], rg.rank() > 0)
    assert rg.Group.world() == rg.Group([0, 1, 2, 3])
    assert rg.Group([2, 0]).name == "rg-da3e59883b89334c"


@pytest.mark.ranks(3, 4, groups=STATIC)
def test_native_works_with_the_backends_own_calls():
    for ranks in my_groups():
        if len(ranks) > 1:
            native = rg.Group(ranks).native
            assert members_of(native) == sorted(ranks)
            # With one of ours in flight, started in a different order on different ranks.
            work = rg.all_reduce(torch.ones(2), group=ranks, async_op=True) if rg.rank() % 2 else None
            assert native_sum(native, rg.rank() + 1.0) == sum(ranks) + len(ranks)
            work = work or rg.all_reduce(torch.ones(2), group=ranks, async_op=True)
            assert_same(work.wait(), torch.ones(2) * len(ranks))
            assert rg.all_gather(rg.rank(), group=native) == sorted(ranks)
            assert rg.Group(native) == rg.Group(sorted(ranks))


@afresh
def test_native_of_one_rank_and_of_a_non_member():
    assert native_sum(rg.Group([rg.rank()]).native, 5.0) == 5.0
    with pytest.raises(rg.InvalidGroupError, match="not in"):
        _ = rg.Group([(rg.rank() + 1) % 4]).native


def test_the_same_members_share_one_native_group():
    if rg.rank() > 0:
        native = rg.Group([3, 1, 2]).native
        assert_usable([1, 2, 3])
        if rg.rank() == 1:  # once it is made, reading it needs no peer
            assert all(rg.Group([2, 3, 1]).native is native for _ in range(100))
        assert_usable([2, 1, 3])


@afresh
def test_only_members_make_a_group_whatever_they_made_before():
    for ranks in ([0, 1], [0, 2], [0, 1, 2], [3, 0], [3, 2]):
        if rg.rank() in ranks:
            assert_usable(ranks)
        sync()  # where the others sit meanwhile, outside the library
    assert_usable()


@afresh
def test_a_group_is_made_while_non_members_compute(tmp_path):
    done = tmp_path / "done"
    if rg.rank() in (1, 3):
        assert_usable([3, 1])
        done.touch()
    deadline = time.monotonic() + 30
    while not done.exists():
        assert time.monotonic() < deadline


@afresh
def test_a_group_that_waits_for_a_member_does_not_hold_up_others():
    waiting = rg.barrier(group=[0, 1, 3], async_op=True) if rg.rank() < 2 else None
    sync()
    if rg.rank() < 3:
        assert_usable([0, 1, 2])
    sync()
    assert (waiting.wait() if waiting else rg.barrier(group=[0, 1, 3])) is None


@afresh
def test_free_waits_for_pending_work_and_reuse_makes_afresh():
    group = rg.Group([3, 1])
    group.free()  # not yet made
    if group.is_member:
        for _ in range(3):
            native = group.native
            work = rg.all_reduce(1, group=group, async_op=True)
            rg.Group([1, 3]).free()
            assert work.done()
            assert work.wait() == 2
            with pytest.raises(rg.InvalidGroupError, match="destroyed"):
                rg.barrier(group=native)
            assert group.native is not native
    if rg.rank() == 0:
        group.free()
        rg.Group.world().free()
    assert_usable()


@afresh
def test_mesh():
    mesh = rg.Mesh({"dp": -1, "tp": 2})
    rank = rg.rank()
    assert mesh.shape == {"dp": 2, "tp": 2}
    assert rg.all_gather(rank, group=mesh["tp"]) == [[0, 1], [0, 1], [2, 3], [2, 3]][rank]
    assert rg.all_gather(rank, group=mesh["dp"]) == [[0, 2], [1, 3], [0, 2], [1, 3]][rank]
    with pytest.raises(rg.InvalidGroupError, match="does not fit 4 ranks"):
        rg.Mesh({"dp": 3})
    partial = rg.Mesh({"a": 1, "b": 2}, ranks=[3, 1])
    if rank % 2:
        assert (partial["a"].ranks, partial["b"].ranks) == ((rank,), (3, 1))
    else:
        with pytest.raises(rg.InvalidGroupError, match="not in the mesh"):
            partial["b"]


static = pytest.mark.ranks(4, init={"groups": STATIC}, launchers=NATURAL)


@static
def test_static_mode_refuses_other_groups():
    for use in (lambda: rg.barrier(group=[1, 0]), lambda: rg.Group([0, 1]).native):
        with pytest.raises(rg.UndeclaredGroupError, match=r"Declared: .*\[0, 2\].*\[1, 2, 3\].*dynamic mode"):
            use()
    assert_usable([rg.rank()])
    assert_usable()


@static
def test_static_groups_exist_from_init_and_cannot_be_freed():
    if rg.rank() == 2:  # alone
        native = rg.Group([0, 2]).native
        rg.Group([0, 2]).free()
        assert rg.Group([2, 0]).native is native
    sync()
    if rg.rank() == 1:
        assert native_sum(rg.Group([1]).native, 5.0) == 5.0
