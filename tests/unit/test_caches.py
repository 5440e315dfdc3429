"""Plans are cached, within a bound on their memory, and never hide a difference between two calls."""

import gc
import tracemalloc
from unittest import mock

import pytest
import torch

import rankgroup as rg
from rankgroup import _cache
from rankgroup._transport.buffers import RowBuffer

from ..resources import python_calls

SMALL_BUDGET = 256 << 10


def new_keys(turn):
    rg.all_reduce({f"key {turn} {n}": 1.0 for n in range(300)})


def new_tensors(turn):
    rg.all_reduce_({f"key {turn} {n}": torch.zeros(turn + 1) for n in range(100)})


def new_layouts(turn):
    value = {f"key {n}": torch.zeros(turn + 1, n + 1) for n in range(20)}
    rg.redistribute(value, rg.Layout([0], rg.Shard(0)), rg.Layout([0], lambda path, ndim: rg.Shard(1)))


@pytest.mark.parametrize("call", [new_keys, new_tensors, new_layouts])
@mock.patch.object(_cache, "BUDGET", SMALL_BUDGET)
def test_ever_new_values_hold_bounded_memory_and_shutdown_releases_it(call):
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    rg.init()
    call(0)
    tracemalloc.start()
    try:
        for turn in range(60):
            call(turn)
        running, in_use = held(), sum(map(bool, _cache._caches))
        rg.shutdown()
        assert running < (in_use + 1) * SMALL_BUDGET  # one more for the recorder
        assert held() < SMALL_BUDGET / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("has_out", [False, True])
def test_tensors_of_one_shape_are_planned_once_and_a_repeated_call_plans_nothing(has_out):
    def planning(count):
        value = [torch.ones(2, 3) for _ in range(count)]
        out = [*map(torch.zeros_like, value)] if has_out else None
        rows, columns = rg.Layout([0], rg.Shard(0)), rg.Layout([0], lambda path, ndim: rg.Shard(1))
        calls = python_calls(lambda: rg.redistribute(value, rows, columns, out=out))
        return [calls.count(name) for name in ("from_pieces", "from_whole", "transfers")]

    rg.init()
    try:
        assert planning(1) == planning(30) != [0, 0, 0]
        assert planning(30) == [0, 0, 0]
    finally:
        rg.shutdown()


def test_a_communicator_keeps_the_rows_of_few_shapes():
    buffer = RowBuffer()
    for size in range(1, 200):
        assert [len(row) for row in buffer[torch.uint8, size, 3][1]] == [size] * 3
        assert len(buffer) <= 32


def test_an_entry_that_is_larger_than_the_budget_is_not_kept():
    cache = _cache.Cache()
    assert [cache.put("small", 1), cache.put("large", 2, _cache.BUDGET)] == [1, 2]
    assert cache == {"small": 1}
