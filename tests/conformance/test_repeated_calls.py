"""A repeated call reuses its plan, and still makes every check."""

import sys

import pytest
import torch

import rankgroup as rg

from ..internals import USES_SHARED_MEMORY
from ..oracle import assert_same, assert_usable
from ..resources import python_calls

pytestmark = [pytest.mark.ranks(4), pytest.mark.transport, pytest.mark.routine_under("python", "torchrun", "mpirun")]


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"])  # Horovod's own Python code is polled a varying number of times
def test_a_repeated_call_makes_few_python_calls():
    x = torch.zeros(1)
    fewest = min((python_calls(lambda: rg.all_reduce_(x)) for _ in range(20)), key=len)  # a long wait makes more
    for_locks = 4 if sys.version_info[:2] == (3, 14) else 0  # see locks.py
    for_dynamo = 1 if torch.__version__ < "2.7" else 0  # see keep_from_compiler
    assert len(fewest) <= (20 if USES_SHARED_MEMORY else 47) + for_locks + for_dynamo, fewest


def test_a_peer_that_differs_is_noticed_however_often_the_call_was_made():
    x = torch.ones(4)
    for odd in (x.view(2, 2), x.int(), torch.ones(5)):
        for _ in range(3):
            rg.all_reduce_(x, "max")
        with pytest.raises(rg.MismatchError):
            rg.all_reduce_(odd if rg.rank() == 2 else x, "max")
    assert_usable()


def test_addresses_strides_and_aliasing_are_looked_at_each_time():
    whole = torch.ones(3, 4)
    for pair, rows in [
        (lambda: [whole[0], whole[1]], [4, 4, 1]),
        (lambda: [whole[1], whole[2]], [1, 4, 4]),
        (lambda: [whole.view(-1)[:4], whole.view(-1)[2:6]], None),
        (lambda: [whole.view(-1)[0:8:2], whole.view(-1)[1:8:2]], [4, 4, 1]),
        (lambda: [whole[0], whole[0]], [4, 1, 1]),
    ]:
        whole.fill_(1)
        rg.all_reduce_(pair())
        expected = [4] * 6 + [1] * 6 if rows is None else [each for each in rows for _ in range(4)]
        assert whole.view(-1).tolist() == expected


def test_requires_grad_and_results_belong_to_each_call():
    results = [rg.all_reduce(torch.ones(2, requires_grad=rg.rank() == turn)) for turn in (9, 1, 9)]
    assert [each.requires_grad for each in results] == [False, True, False]
    results[0].zero_()
    assert_same(results[2], torch.full((2,), 4.0))


def test_structures_with_the_same_leaves_get_their_own_plans():
    shapes = [[[1], [], 1], [[1, []], 1], [[], [1], 1], [[[], 1], 1], [[1], [1]], [[1], (1,)], [[1, 1]]]
    for usual, odd in zip(shapes, shapes[1:] + shapes[:1], strict=True):
        rg.all_reduce(usual)
        with pytest.raises(rg.MismatchError):
            rg.all_reduce(odd if rg.rank() == 2 else usual)
