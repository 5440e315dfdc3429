"""Random programs of collectives on random overlapping groups, against the one-process oracle."""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import rankgroup as rg

from ..internals import sync
from ..oracle import reducible
from ..steps import NAMES, Step, ops_for, run_steps


@st.composite
def programs(draw):
    groups = draw(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True), min_size=2, max_size=3))
    steps = []
    for _ in range(draw(st.integers(4, 10))):
        name = draw(st.sampled_from(NAMES))
        ranks = draw(st.sampled_from(groups).flatmap(st.permutations))
        op = draw(st.sampled_from(ops_for(name, len(ranks))))
        leaves = draw(st.lists(st.tuples(st.integers(0, 300), st.sampled_from(reducible(op))), min_size=1, max_size=3))
        root, salt = draw(st.sampled_from(ranks)), draw(st.integers(0, 1000))
        steps.append(Step(name, ranks, root, op, leaves, salt, draw(st.sets(st.integers(0, 3)))))
    return steps


@pytest.mark.ranks(4)
def test_random_programs(placement):
    # Rank 0 draws them. After a failure the ranks are out of step, so there is no shrinking.
    @seed(placement.launcher.name)
    @settings(max_examples=8, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(programs())
    def check(steps):
        run_steps(sync(steps)[0])

    if rg.rank() == 0:
        check()
    while steps := sync()[0]:
        run_steps(steps)
