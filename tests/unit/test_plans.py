"""Plans of redistributions on up to 64 ranks, carried out in one process."""

import math
import pickle
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rankgroup as rg
from rankgroup._redistribute import tiling
from rankgroup._redistribute.dtensors import in_cutting_order
from rankgroup._redistribute.schedule import Route, schedule, transfers
from rankgroup._values.placements import Grid

from ..layouts import numbered, pieces

seeded = settings(max_examples=120, derandomize=True, database=None)


@st.composite
def layouts(draw, ndim, partial):
    mesh = draw(
        st.lists(st.sampled_from([1, 2, 3, 4, 8, 64]), min_size=1, max_size=3).filter(lambda m: math.prod(m) <= 64)
    )
    ranks = draw(st.permutations(range(draw(st.sampled_from([math.prod(mesh), 64])))))[: math.prod(mesh)]
    choices = [rg.Replicate(), *map(rg.Shard, range(-1, ndim)), *[rg.Partial()] * partial]
    return rg.Layout(torch.tensor(ranks).view(mesh), [draw(st.sampled_from(choices)) for _ in mesh])


@st.composite
def moves(draw, partial=True):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 5, 13, 70]), max_size=3).filter(lambda s: math.prod(s) < 1000))
    whole, src, dst = numbered(shape), draw(layouts(len(shape), partial)), draw(layouts(len(shape), False))
    return whole, src, dst, pieces(whole, src, rng=random.Random(draw(st.integers(0, 9))))


def route(src, dst, held):
    shapes = tuple(tuple(held[rank].shape) for rank in src.ranks)
    source = tiling.from_pieces(Grid(src.ranks, src.shape), src.placements, shapes)
    target = tiling.from_whole(Grid(dst.ranks, dst.shape), dst.placements, tiling.shape_of(source.box))
    return Route("cpu", torch.int64, source, target)


@seeded
@given(moves())
def test_every_rank_ends_with_its_piece(move):
    whole, src, dst, held = move
    _, _, source, target = route(src, dst, held)
    results = {rank: torch.zeros(tiling.shape_of(box), dtype=torch.int64) for rank, box in target.held.items()}
    for box, senders, receiver in transfers(source, target):
        for sender in senders:
            results[receiver][tiling.slices(box, target.held[receiver])] += held[sender][
                tiling.slices(box, source.held[sender])
            ]
    torch.testing.assert_close(results, pieces(whole, dst), rtol=0, atol=0)


@seeded
@given(moves(partial=False))
def test_a_rank_receives_only_what_it_lacks(move):
    whole, src, dst, held = move
    received = Counter()
    for box, senders, receiver in transfers(*route(src, dst, held)[2:]):
        received[receiver] += tiling.volume(box) * (senders != (receiver,))
    for rank, wanted in pieces(whole, dst).items():
        assert received[rank] == (~torch.isin(wanted.flatten(), held.get(rank, torch.tensor([-1])).flatten())).sum()


@settings(seeded, max_examples=40)
@given(moves(), st.sampled_from([1024, 4096]))
def test_the_ranks_schedules_agree_and_keep_to_the_chunk(move, chunk):
    _, src, dst, held = move
    members = tuple(sorted({*src.ranks, *dst.ranks}))
    plans = {me: schedule((route(src, dst, held),), members, me, chunk) for me in members[:5]}
    assert len({repr((len(plan.broadcasts), plan.sums, len(plan.rounds))) for plan in plans.values()}) == 1

    def traffic(me, this, peer, incoming):
        sender, receiver = (peer, me) if incoming else (me, peer)
        indices = [
            s.in_target if incoming else s.in_source
            for s in this.steps
            if s.receiver == receiver and sender in s.senders
        ]
        return [[each.stop - each.start for each in index] for index in indices]

    for me, plan in plans.items():
        for number, this in enumerate(plan.rounds):
            for incoming in (False, True):
                shapes = {peer: traffic(me, this, peer, incoming) for peer in members if peer != me}
                assert 8 * sum(math.prod(shape) for each in shapes.values() for shape in each) <= chunk
                for peer in plans.keys() - {me}:
                    assert shapes[peer] == traffic(peer, plans[peer].rounds[number], me, not incoming)


def plan_of(src, dst, shape=(64, 8)):
    found = route(src, dst, pieces(numbered(shape), src))
    return transfers(*found[2:]), schedule((found,), tuple(sorted({*src.ranks, *dst.ranks})), 0, 1 << 20)


@pytest.mark.parametrize("wanted", [rg.Shard(0), rg.Replicate()], ids=str)
def test_sends_are_spread_over_replicas(wanted):
    planned, _ = plan_of(rg.Layout([[0, 1], [2, 3]], [rg.Replicate(), rg.Shard(1)]), rg.Layout(range(4, 12), wanted))
    assert Counter(each.senders for each in planned) == {(rank,): 4 for rank in range(4)}


def test_a_plan_that_is_a_collective_uses_it():
    everyone = rg.Layout(range(4), rg.Replicate())
    _, sums = plan_of(rg.Layout(range(4), rg.Partial()), everyone)
    _, broadcast = plan_of(rg.Layout([2], rg.Replicate()), everyone)
    assert (sums.sums, sums.rounds, len(broadcast.broadcasts), broadcast.rounds) == ([0], [], 1, [])


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1)), min_size=1, max_size=4), st.randoms())
def test_strided_shards_are_shards_in_another_order(axes, rng):
    sizes, dims = zip(*axes, strict=True)
    turn = rng.sample(range(len(axes)), len(axes))  # when each axis cuts
    factors = [
        math.prod(sizes[b] for b in range(a + 1, len(axes)) if dims[b] == dims[a] and turn[b] < turn[a])
        for a in range(len(axes))
    ]
    whole, ranks = numbered((81, 81))[: math.prod(sizes), : math.prod(sizes)], numbered(sizes)
    grid, placements = in_cutting_order(Grid(tuple(range(ranks.numel())), sizes), tuple(map(rg.Shard, dims)), factors)
    for rank, found in pieces(whole, rg.Layout(grid.nested(), placements)).items():
        expected = whole
        for size, dim, factor, index in zip(sizes, dims, factors, (ranks == rank).nonzero()[0], strict=True):
            expected = torch.cat([each.chunk(size, dim)[index] for each in expected.chunk(factor, dim)], dim)
        assert torch.equal(found, expected)


def test_only_whole_replicas_are_kept():
    grid, placements = Grid(tuple(range(8)), (2, 2, 2)), (rg.Shard(0), rg.Replicate(), rg.Partial())
    whole = tiling.from_whole(grid, placements, (4,))
    assert list(tiling.within(whole, {0, 1, 2, 6, 7}).held) == [0, 1, 6, 7]
    assert tiling.within(whole, {0, 1, 2, 3, 4, 6}) is None
    assert tiling.addends(whole, 6) == {6, 7}


def test_a_layout_is_a_value():
    layout = rg.Layout([[3, 1], [2, 0]], [rg.Replicate(), rg.Shard(-1, [1, 2])])
    same = rg.Layout(rg.Mesh({"dp": 2, "tp": 2}, ranks=[3, 1, 2, 0]), (rg.Replicate(), rg.Shard(-1, (1, 2))))
    assert (layout.ranks, layout.shape) == ((3, 1, 2, 0), (2, 2))
    assert len({layout, same, pickle.loads(pickle.dumps(layout)), eval(repr(layout), vars(rg))}) == 1


@pytest.mark.parametrize(
    ("ranks", "placements", "error", "words"),
    [
        ([[0, 1], [2]], [rg.Shard(0)] * 2, rg.InvalidGroupError, "equally long"),
        ([[0, 1], [1, 2]], [rg.Shard(0)] * 2, rg.InvalidGroupError, "each rank once"),
        ([0, [1]], rg.Shard(0), rg.InvalidGroupError, "must be an integer"),
        ([], rg.Shard(0), rg.InvalidGroupError, "at least one rank"),
        ([[0, 1], [2, 3]], rg.Shard(0), ValueError, "need 2 placements"),
        ([0, 1], rg.Shard(0, [1, 2, 3]), ValueError, "sizes must be 2 integers"),
        ([0, 1], 0, TypeError, "a placement must be"),
        ([0, 1], rg.Replicate, TypeError, "a placement must be"),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused(ranks, placements, error, words):
    with pytest.raises(error, match=words):
        rg.Layout(ranks, placements)
