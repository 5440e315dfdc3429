"""redistribute, against one process that holds the whole tensor."""

import contextlib
import itertools
import random
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch

import rankgroup as rg
from rankgroup import Layout, Partial, Replicate, Shard
from rankgroup._collectives.channel import Channel

from ..layouts import COLUMNS, MOVES, ROWS, WORLD, numbered, pieces, without_partial
from ..matrix import NATURAL, STATIC
from ..oracle import BULK, DTYPES, Record, assert_same, assert_usable, noise, sample, tiny_limits

pytestmark = [
    pytest.mark.ranks(4, launchers=NATURAL),
    pytest.mark.transport,
    pytest.mark.routine_under("python", "torchrun", "mpirun"),
    pytest.mark.tensors,
]


def check(src, dst, whole, rng=None, **options):
    result = rg.redistribute(pieces(whole, src, rng=rng).get(rg.rank()), src, dst, **options)
    if rg.rank() in (*src.ranks, *dst.ranks):
        assert_same(result, pieces(whole, dst).get(rg.rank(), whole.new_empty(0)), f"{src} to {dst}")


@pytest.mark.ranks(4, groups=STATIC)
def test_values_and_gradients_between_any_two_layouts():
    whole, gradient = sample(0, (7, 2)), sample(1, (7, 2))
    for seed, (src, dst) in enumerate(MOVES):
        x = pieces(whole, src, rng=random.Random(seed)).get(rg.rank())
        y = rg.redistribute(None if x is None else x.requires_grad_(), src, dst)
        nothing = torch.empty(0, device="cpu" if x is None and rg.rank() not in dst.ranks else whole.device)
        assert_same(y, pieces(whole, dst).get(rg.rank(), nothing), f"{src} to {dst}")
        y.backward(pieces(gradient, dst).get(rg.rank(), nothing))
        if x is not None:
            assert_same(x.grad, pieces(gradient, src, without_partial(src.placements), random.Random(seed))[rg.rank()])


@pytest.mark.ranks(1)
def test_alone():
    x = sample(0, (3, 2)).requires_grad_()
    y = rg.redistribute(x, Layout([0], Partial()), Layout(None, Shard(1)))
    y.backward(x.detach())
    assert_same([y, x.grad], [x, x])
    assert y.data_ptr() != x.data_ptr()


def test_in_many_rounds_and_at_a_size_that_needs_none():
    with tiny_limits(chunk=700):
        for src, dst in MOVES[:8]:
            check(src, dst, sample(0, (20, 3, 7)).transpose(0, 2))
    check(ROWS, COLUMNS, sample(0, (2, BULK)))
    check(ROWS, COLUMNS, torch.empty(0, 5))


def test_every_dtype_and_stride_in_one_message():
    wholes = [noise(0, (5, 3), dtype) for dtype in DTYPES]
    mine = [pieces(each.T.contiguous().T, ROWS).get(rg.rank()) for each in wholes]
    result = rg.redistribute(mine if rg.rank() < 2 else None, ROWS, COLUMNS)
    assert_same(result, [pieces(each, COLUMNS).get(rg.rank(), each.new_empty(0)) for each in wholes])


def test_addends_of_half_precision_are_rounded_once():
    mine = torch.tensor([256.0 if rg.rank() == 0 else 1.0] * 4, dtype=torch.bfloat16)
    for placement in (Shard(0), Replicate()):
        assert rg.redistribute(mine, Layout(WORLD, Partial()), Layout(WORLD, placement)).unique().tolist() == [260]


@pytest.mark.ranks(4, groups=STATIC, launchers=NATURAL)
def test_a_state_dict_goes_to_ranks_that_know_no_key():
    def state(place):
        tensors = {"weight": numbered((4, 6)), "bias": numbered((5,)), "steps": torch.tensor(3)}
        placed = {key: place(key, each) for key, each in tensors.items()}
        return {"layer": [placed], "extra": Record("name", np.arange(3))}

    def rows(path, ndim):
        assert (rg.rank() < 2, path[:2], ndim > 0) == (True, ("layer", 0), True)
        return Shard(0) if path[-1] == "weight" else Replicate()

    def last_dim(path, ndim):
        assert rg.rank() >= 2
        return [Shard(ndim - 1)]

    src, dst, me = Layout([0, 1], rows), Layout([3, 2], last_dim), rg.rank()
    mine = state(lambda key, each: each.chunk(2)[me] if key == "weight" else each) if me < 2 else None
    result = rg.redistribute(mine, src, dst, async_op=True).wait()
    if me < 2:
        assert_same(result, state(lambda key, each: each.new_empty(0)))
    else:
        assert_same(result, state(lambda key, each: each.chunk(2, -1)[3 - me] if each.ndim else each))


def test_each_rank_receives_the_fewest_elements():
    whole = numbered((11, 5))  # a shape of its own, or the data would be sent with the handshake
    for src, dst in [MOVES[index] for index in (0, 1, 2, 3, 8)]:
        with mock.patch.object(Channel, "all_to_all", autospec=True, side_effect=Channel.all_to_all) as spy:
            check(src, dst, whole)
        received = sum(each.nbytes for call in spy.call_args_list for each in call.args[2]) // whole.itemsize
        wanted, had = (pieces(whole, each).get(rg.rank(), whole[:0]) for each in (dst, src))
        assert received == (~torch.isin(wanted.flatten(), had.flatten())).sum()


@pytest.mark.only_on("cpu")  # it counts on a short cut that only CPU tensors take
def test_a_move_like_the_last_takes_one_round_and_one_that_only_seems_so_is_still_right():
    def rounds(lengths):
        whole = numbered((sum(lengths), 3))
        with mock.patch.object(Channel, "all_to_all", autospec=True, side_effect=Channel.all_to_all) as spy:
            result = rg.redistribute(whole.split(lengths)[rg.rank()] if rg.rank() < 2 else None, ROWS, dst)
        assert_same(result, pieces(whole, dst).get(rg.rank(), whole.new_empty(0)))
        return 1 + spy.call_count

    dst = Layout([3, 2, 1], Shard(0))
    assert [rounds(each) for each in ([9, 2], [9, 2], [9, 5], [9, 2], [9, 2])] == [2, 1, 2, 2, 1]


def test_grad_partial_sums_in_backward_and_again_in_a_second_one():
    replicated = Layout(WORLD, Replicate())
    x = {
        "vector": sample(0, (3,)).requires_grad_(),
        "scalar": torch.tensor(2.0, requires_grad=True),
        "id": numbered((2,)),
    }
    y = rg.redistribute(x, replicated, replicated, grad=Partial())
    assert_same(y, x)
    loss = (rg.rank() + 1) * (y["vector"].pow(2).sum() + y["scalar"])
    first, scalar = torch.autograd.grad(loss, [x["vector"], x["scalar"]], create_graph=True)
    assert_same([first, scalar], [20 * x["vector"], torch.tensor(10.0)])
    assert_same(torch.autograd.grad(first.sum(), x["vector"])[0], torch.full((3,), 20.0))


def test_every_rank_runs_the_same_backward_through_a_chain():
    whole, layouts = sample(0, (4, 3)), [ROWS, Layout([2, 1], Shard(1)), Layout([3], Replicate())]
    x = pieces(whole, ROWS).get(rg.rank())
    y = x if x is None else x.requires_grad_(rg.rank() == 0)
    for src, dst in itertools.pairwise(layouts):
        y = rg.redistribute(y, src, dst) * 2
    y.pow(2).sum().backward()
    if rg.rank() == 0:
        assert_same(x.grad, 32 * x)


def test_a_structure_that_a_receiver_cannot_build_is_its_own_affair():
    local = namedtuple("local", "weight")
    with pytest.raises(TypeError, match="at module level") if rg.rank() > 1 else contextlib.nullcontext():
        rg.redistribute(local(ONES) if rg.rank() < 2 else None, ROWS, COLUMNS)
    assert_usable()


def failing(path, ndim):
    return {}[path]


ONES = torch.ones(2, 3)
MISFITS = {
    "dtype": ({1: ONES.double()}, {}, r"differ in dtype.*\n  rank 0: float32\[2, 3\] as Shard\(0\)\n  rank 1: float64"),
    "ndim": ({1: ONES[0]}, {}, r"number of dimensions.*\n.*\n  rank 1: float32\[3\]"),
    "other sizes": ({0: {"w": ONES}, 1: {"w": ONES.T}}, {}, r"differ in another dim than 0 \(at value\['w'\]\)"),
    "structure": ({1: [ONES]}, {}, r"differ in structure.*\n  rank 0: \*\n  rank 1: \[\*\]"),
    "missing": ({1: None}, {}, "rank 1: no tensor"),
    "replicas": ({1: ONES[:1]}, {"src": Layout([0, 1], Replicate())}, r"pieces of Replicate\(\) differ in shape"),
    "source sizes": ({}, {"src": Layout([0, 1], Shard(0, [1, 3]))}, r"have the sizes \[2, 2\]"),
    "sizes": ({}, {"dst": Layout([1, 2, 3], Shard(1, [1, 1, 2]))}, "add up to 4, but dim 1 has 3"),
    "dim": ({}, {"dst": Layout([1, 2, 3], Shard(2))}, "dim must be from -2 to 1"),
    "grad": ({}, {"grad": Partial()}, "only Replicate may become Partial"),
    "bool": ({0: ONES.bool(), 1: ONES.bool()}, {"src": Layout([0, 1], Partial())}, "cannot be Partial"),
    "function": ({}, {"dst": Layout([1, 2, 3], failing)}, "ranks 1, 2, 3: raised KeyError"),
    "src functions": ({}, {"src": Layout([0, 1], lambda path, ndim: Shard(rg.rank()))}, "disagree on the placements"),
    "dst functions": ({}, {"dst": Layout([1, 2, 3], lambda *_: Shard(rg.rank() // 3))}, r"rank 3: wants Shard\(1\)"),
}


@pytest.mark.only_on("cpu")  # it expects CPU results, or a message that describes them
def test_pieces_that_do_not_fit_are_named_on_every_rank():
    for values, arguments, words in MISFITS.values():
        with pytest.raises(rg.MismatchError, match=words):
            rg.redistribute(values.get(rg.rank(), ONES), **{"src": ROWS, "dst": COLUMNS, **arguments})
    with pytest.raises(rg.MismatchError, match=r"(?s)disagree on dst.*rank 2: .*dst=\[1, 2, 3\] as Shard\(0\)"):
        rg.redistribute(ONES, ROWS, Layout([1, 2, 3], Shard(int(rg.rank() != 2))))
    with pytest.raises(TypeError if rg.rank() == 1 else rg.MismatchError, match="to_dense"):
        rg.redistribute(ONES.to_sparse() if rg.rank() == 1 else ONES, ROWS, COLUMNS)
    with pytest.raises(ValueError, match="Partial describes a source"):
        rg.redistribute(ONES, ROWS, Layout(WORLD, Partial()))
    with pytest.raises(TypeError, match="redistribute: dst must be a Layout"):
        rg.redistribute(ONES, ROWS, Shard(1))
    with pytest.raises(rg.InvalidGroupError, match="holds rank 4"):
        rg.redistribute(ONES, ROWS, Layout([4], Replicate()))
    assert_usable()
