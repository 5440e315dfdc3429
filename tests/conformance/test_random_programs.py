"""Random programs of collectives on random overlapping groups, against the one-process oracle."""

from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import rankgroup as rg

from ..harness.setups import ALL
from ..oracle import OPS, assert_same, reduced, reducible, sample, tiny_limits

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


@st.composite
def programs(draw):
    groups = draw(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True), min_size=2, max_size=3))
    steps = []
    for _ in range(draw(st.integers(4, 10))):
        name = draw(st.sampled_from(NAMES))
        ranks = draw(st.sampled_from(groups).flatmap(st.permutations))
        op = draw(st.sampled_from(["min", "max", "prod"] if name == "all_reduce_" else OPS))
        leaves = draw(st.lists(st.tuples(st.integers(0, 300), st.sampled_from(reducible(op))), min_size=1, max_size=3))
        root, salt = draw(st.sampled_from(ranks)), draw(st.integers(0, 1000))
        steps.append(Step(name, ranks, root, op, leaves, salt, draw(st.sets(st.integers(0, 3)))))
    return steps


def value(step, sender, receiver=0, ragged=False):
    salt = step.salt + 4 * sender + receiver
    return [sample(salt, (length * (1 + ragged * salt % 3),), dtype) for length, dtype in step.leaves]


def plan(step, me):
    """This member's arguments, keyword arguments and expected result."""
    name, ranks, root, op = step[:4]
    position = ranks.index(me)
    if "reduce" in name:
        total = [reduced(column, op) for column in zip(*(value(step, rank) for rank in ranks), strict=True)]
        if name == "reduce_scatter":
            total = [[*each.chunk(len(ranks)), *[each[:0]] * 3][position] for each in total]
        if name == "reduce":
            return [value(step, me), root], {"op": op}, total if me == root else None
        return [value(step, me), op], {}, total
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


def run_program(steps):
    me, outcomes = rg.rank(), []
    steps = [Step(*step) for step in steps]
    with tiny_limits():
        for step in steps:
            if me in step.ranks and step.name == "free":
                rg.Group(step.ranks).free()
            elif me in step.ranks:
                arguments, options, expected = plan(step, me)
                result = getattr(rg, step.name)(*arguments, **options, group=step.ranks, async_op=me in step.async_on)
                outcomes.append((result, expected))
        for result, expected in reversed(outcomes):
            assert_same(result.wait() if isinstance(result, rg.Work) else result, expected)
        for step in steps:
            rg.Group(step.ranks).free()


@pytest.mark.ranks(4)
def test_random_programs(job):
    # Shrinking would restart the job at every failing attempt.
    @seed(ALL.index(job.setup))
    @settings(max_examples=8, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(programs())
    def check(steps):
        job.call(run_program, {"steps": [tuple(step) for step in steps]}, init={})

    check()
