"""Both sides of every size at which the route changes."""

from unittest import mock

import numpy as np
import pytest
import torch

import rankgroup as rg
from rankgroup._values.encoding import encode

from ..internals import LIMITS, USES_SHARED_MEMORY, communicator_of, current_limits, plans
from ..matrix import NATURAL
from ..oracle import assert_same, my_groups, noise, reduced, sample, tiny_limits

pytestmark = [pytest.mark.ranks(4), pytest.mark.transport]


def check_reductions(ranks, count, dtype):
    inputs = [sample(rank, (count,), dtype) for rank in ranks]
    mine = inputs[ranks.index(rg.rank())]
    assert_same(rg.all_reduce(mine, group=ranks), reduced(inputs, "sum"))
    assert_same(rg.broadcast_(mine, ranks[-1], group=ranks), inputs[-1])


def check_moves(ranks, make):
    inputs = [make(rank) for rank in ranks]
    mine = inputs[ranks.index(rg.rank())]
    assert_same(rg.all_gather(mine, group=ranks), inputs)
    assert_same(rg.broadcast(mine, ranks[-1], group=ranks), inputs[-1])


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_around_what_is_sent_with_the_handshake(beyond):
    for ranks in my_groups():
        room = current_limits().eager_bytes(len(ranks))
        check_reductions(ranks, room + beyond, torch.uint8)
        check_reductions(ranks, room // 4 + beyond, torch.float32)
        # Numbers and headers take their share of the room.
        total = rg.all_reduce((torch.ones(room - len("[1]") + beyond, dtype=torch.uint8), 1), group=ranks)
        assert (total[0].unique().tolist(), total[1]) == ([len(ranks)], len(ranks))
        count = room - len(encode(noise(0, (room,), torch.uint8), allow_pickle=False).header) + beyond
        check_moves(ranks, lambda rank, count=count: noise(rank, (count - rank % 2,), torch.uint8))


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_around_the_longest_eager_header(beyond):
    with tiny_limits():
        for ranks in my_groups():
            count = current_limits().eager_bytes(len(ranks)) - len(encode("", allow_pickle=False).header) + beyond
            check_moves(ranks, lambda rank, count=count: str(rank) * (count - rank % 2))


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_around_whole_chunks(beyond):
    with tiny_limits(chunk=1200):
        for ranks in my_groups():
            check_reductions(ranks, 2 * 1200 + beyond, torch.uint8)
            check_reductions(ranks, 2 * 300 + beyond, torch.float32)
            check_reductions(ranks, 16 * 300 + beyond, torch.float32)  # what Gloo takes at once
            check_moves(ranks, lambda rank: noise(rank, (1200 + beyond,), torch.uint8))


@pytest.mark.ranks(3, launchers=NATURAL)
@pytest.mark.routine_under("torchrun")
def test_just_over_a_chunk_of_the_real_size():
    ranks = [2, 1]
    if rg.rank() not in ranks:
        return
    check_reductions(ranks, LIMITS.chunk // 8 + 1, torch.float64)
    check_reductions(ranks, LIMITS.chunk // 2 + 1, torch.bfloat16)
    check_moves(ranks, lambda rank: noise(rank, (LIMITS.chunk // 8 + rank,), torch.int64))


def test_leaves_that_straddle_chunks_and_headers_longer_than_one():
    def value(rank):
        return {f"leaf {n}": sample(rank + n, (n * 7 % 50,), (torch.int16, torch.float32)[n % 2]) for n in range(60)}

    ranks = list(range(rg.world_size()))
    with tiny_limits(chunk=1501):
        result = rg.all_reduce([value(rg.rank()), list(range(500))])
        check_moves(ranks, value)
    inputs = [value(rank) for rank in ranks]
    assert_same(result[0], {key: reduced([each[key] for each in inputs], "sum") for key in inputs[0]})
    assert result[1] == [n * len(ranks) for n in range(500)]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_pieces_that_are_joined_in_blocks(dim):
    def value(rank):
        def shape(*sizes):
            return [size + rank * (axis == dim % 3) for axis, size in enumerate(sizes)]

        tied = noise(rank, shape(3, 4, 5), torch.int16)
        return {
            "rows longer than a block": noise(rank, shape(2, 2, 90), torch.float64),
            "strided": noise(rank, shape(5, 4, 3)[::-1], torch.complex64).permute(2, 1, 0).conj(),
            "array": noise(rank, shape(4, 5, 6), torch.int32).numpy().astype(">i4"),
            "tied": tied,
            "tied again": tied,
            "sometimes empty": noise(rank, shape(1, 1, 7) if rank != 1 else [0], torch.uint8),
        }

    def joined(column):
        if isinstance(column[0], np.ndarray):
            return np.concatenate(column, dim, dtype=">i4")
        return torch.cat([each for each in column if each.numel()], dim)

    for ranks in (ranks for ranks in my_groups() if ranks != [1]):
        inputs = [value(rank) for rank in ranks if rank != 3]
        expected = {key: joined([each[key] for each in inputs]) for key in inputs[0]}
        mine = None if rg.rank() == 3 else value(rg.rank())
        with tiny_limits(chunk=3000):
            assert_same(rg.all_gather(mine, dim=dim, group=ranks), expected)
            on_last = rg.gather(mine, ranks[-1], dim=dim, group=ranks, async_op=True).wait()
        assert_same(on_last, expected if rg.rank() == ranks[-1] else None)


def test_a_small_piece_beside_large_ones_and_their_gradients():
    def piece(rank):
        return sample(rank, (2, LIMITS.eager // 4 if rank % 2 else 3))

    mine, whole = piece(rg.rank()).requires_grad_(), torch.cat([*map(piece, range(4))], 1)
    for x in (mine, mine.detach()):
        assert_same(rg.all_gather(x, dim=1).detach(), whole)
    (rg.all_gather(mine, dim=1).mul_(2) * whole).sum().backward()
    assert_same(mine.grad, 8 * mine.detach())


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_parts_that_are_reduced_in_blocks(dim):
    def value(rank):
        leaves = [sample(rank, (9, 7, 5)), sample(rank, (2, 3, 400)), sample(rank, (6, 5, 3), torch.int16)]
        return [*leaves, sample(rank, (4, 5, 6)).transpose(0, 2), sample(rank, (0, 4, 4)), sample(rank, ())]

    for ranks in my_groups():
        totals = [reduced(column, "sum") for column in zip(*map(value, ranks), strict=True)]
        parts = [[*t.chunk(len(ranks), dim), *[t.narrow(dim, 0, 0)] * 4] if t.ndim else [t] * 4 for t in totals]
        with tiny_limits(chunk=1000):
            result = rg.reduce_scatter(value(rg.rank()), dim=dim, group=ranks)
        assert_same(result, [each[ranks.index(rg.rank())] for each in parts])


def count_rounds(call):
    """How many times a call on the world uses its transport."""
    connection = communicator_of(range(rg.world_size())).connection
    plans.clear()
    transport = connection.shared_memory or connection.transport
    if connection.shared_memory:
        with mock.patch.object(transport, "finish", wraps=transport.finish) as finish:
            call()
        return finish.call_count
    spy = mock.Mock(wraps=transport, traits=transport.traits._replace(slow=None))
    with mock.patch.object(connection, "transport", spy):
        call()
    return len(spy.method_calls)


@pytest.mark.parametrize(
    "name", ["all_reduce", "all_reduce_", "broadcast", "broadcast_", "all_gather", "reduce_scatter"]
)
def test_rounds_do_not_grow_with_the_number_of_leaves(name):
    function = getattr(rg, name)
    assert count_rounds(lambda: function([torch.ones(4) for _ in range(500)])) == 1
    rounds = 1 if USES_SHARED_MEMORY and name not in ("broadcast", "all_gather") else 2  # as sizes are known or not
    assert count_rounds(lambda: function([torch.ones(1000) for _ in range(500)])) == rounds


@pytest.mark.ranks(4, init={"checks": False})
def test_without_checks_a_large_call_saves_its_handshake():
    for ranks in my_groups():
        for count in (5, LIMITS.eager):
            check_reductions(ranks, count, torch.float32)
            check_reductions(ranks, count, torch.bfloat16)
            check_moves(ranks, lambda rank, count=count: sample(rank, (count,)))
            assert rg.all_reduce([torch.ones(count), 1], group=ranks)[1] == len(ranks)
    large = torch.ones(LIMITS.eager)
    rounds = [count_rounds(lambda f=f: f(large)) for f in (rg.all_reduce, rg.all_reduce_, rg.broadcast_)]
    assert rounds == ([1, 1, 1] if USES_SHARED_MEMORY else [2, 1, 1])  # there it goes with the first data anyway
