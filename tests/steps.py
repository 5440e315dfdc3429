"""Programs of collectives as data, and running one against the one-process oracle."""

import time
from typing import NamedTuple

import pytest
import torch

import rankgroup as rg

from .internals import LIMITS
from .oracle import OPS, assert_same, reduced, sample, tiny_limits

NAMES = ["all_reduce", "all_reduce_", "reduce", "reduce_scatter", "broadcast", "broadcast_"]
NAMES += ["all_gather", "gather", "scatter", "all_to_all", "barrier", "free"]


class Step(NamedTuple):
    name: str
    ranks: list
    root: int
    op: str
    leaves: list  # (length, dtype)
    salt: int
    async_on: set
    slow: int | None = None  # the rank that dawdles first
    wrong: int | None = None  # the member that makes another call


def ops_for(name, size):
    """Those that keep every dtype if in place, and whose results on the oracle's samples are exact."""
    ops = ["min", "max", "prod"] if name == "all_reduce_" else OPS
    return [op for op in ops if op != "prod" or size <= 4]


def value(step, sender, receiver=0, ragged=False):
    salt = step.salt + 6 * sender + receiver
    return [sample(salt, (length * (1 + ragged * salt % 3),), dtype) for length, dtype in step.leaves]


def plan(step, me):
    """This member's arguments, keyword arguments and expected result."""
    name, ranks, root, op = step[:4]
    position = ranks.index(me)
    if "reduce" in name:
        total = [reduced(column, op) for column in zip(*(value(step, rank) for rank in ranks), strict=True)]
        if name == "reduce_scatter":
            total = [[*each.chunk(len(ranks)), *[each[:0]] * len(ranks)][position] for each in total]
        # A large group adds in a tree, and the float64 sum in the mean of 64-bit integers depends on the order.
        rounds = op == "mean" and any(dtype in (torch.int64, torch.uint64) for _, dtype in step.leaves)
        options = {"deterministic": True} if rounds and len(ranks) > LIMITS.max_small_group else {}
        if name == "reduce":
            return [value(step, me), root], {"op": op, **options}, total if me == root else None
        return [value(step, me), op], options, total
    everyones = [value(step, rank, ragged=True) for rank in ranks]
    outgoing = [value(step, me, rank, ragged=True) for rank in ranks]
    incoming = [value(step, rank, me, ragged=True) for rank in ranks]
    return {
        "broadcast": ([everyones[position], root], {}, everyones[ranks.index(root)]),
        "broadcast_": ([value(step, me), root], {}, value(step, root)),
        "all_gather": ([everyones[position]], {}, everyones),
        "gather": ([everyones[position], root], {}, everyones if me == root else None),
        "scatter": ([outgoing, root], {}, incoming[ranks.index(root)]),
        "all_to_all": ([outgoing], {}, incoming),
        "barrier": ([], {}, None),
    }[name]


def start(step, me):
    """Make this member's call, and return a function that checks its outcome."""
    name, (arguments, options, expected) = step.name, plan(step, me)
    if me == step.wrong:
        name, arguments, options = "all_reduce", [{"not": 1, "the same": 2}], {}
    try:
        result = getattr(rg, name)(*arguments, **options, group=step.ranks, async_op=me in step.async_on)
    except rg.MismatchError as error:
        result = error

    def check():
        if step.wrong is None:
            assert_same(result.wait() if isinstance(result, rg.Work) else result, expected, str(step))
        elif isinstance(result, rg.Work):
            with pytest.raises(rg.MismatchError):
                result.wait()
        else:
            assert isinstance(result, rg.MismatchError)

    return check


def run_steps(steps, limits=tiny_limits):
    """Results are waited for last to first, and every group is freed at the end."""
    me, checks = rg.rank(), []
    steps = [Step(*step) for step in steps]
    with limits():
        for step in steps:
            if me == step.slow:
                time.sleep(0.08)  # long enough for the others to turn to the store
            if me in step.ranks and step.name == "free":
                rg.Group(step.ranks).free()
            elif me in step.ranks:
                checks.append(start(step, me))
        for check in reversed(checks):
            check()
        for step in steps:
            rg.Group(step.ranks).free()
