"""Seeded random traffic on 4 to 6 ranks, with every result checked and resources counted."""

import itertools
import os
import random
import time

import pytest

import rankgroup as rg

from ..internals import USES_SHARED_MEMORY
from ..matrix import NATURAL
from ..oracle import reducible
from ..resources import assert_flat, held
from ..steps import NAMES, Step, ops_for, run_steps

STEPS_A_ROUND = 50


def random_steps(seed, size):
    rng = random.Random(seed)
    groups = [rng.sample(range(size), rng.randint(2, size)) for _ in range(4)]
    while True:
        name, members = rng.choice(NAMES[:-1] * 3 + ["free"]), rng.choice(groups)
        ranks = rng.sample(members, len(members))
        op = rng.choice(ops_for(name, len(ranks)))
        leaves = [(rng.choice([0, 1, 9, 40, 400]), rng.choice(reducible(op))) for _ in range(rng.randint(1, 2))]
        root, salt = rng.choice(ranks), rng.randrange(1000)
        for _ in range(rng.choice([1, 1, 1, 5])):  # from its third time, a call takes the compiled path
            async_on = {rank for rank in ranks if rng.random() < 0.5}
            slow = rng.choice(ranks) if rng.random() < 0.01 else None
            wrong = rng.choice(ranks) if rng.random() < 0.04 else None
            salt += rng.choice([3, 3, 3, 1])  # 3 keeps the ragged lengths
            yield Step(name, ranks, root, op, leaves, salt, async_on, slow, wrong)


def rounds(seeds, **options):
    """Returns how many operations, mismatches and frees there were, each counted once and not once a member."""
    steps = []
    for seed in seeds:
        steps += (latest := [*itertools.islice(random_steps(seed, rg.world_size()), STEPS_A_ROUND)])
        run_steps(latest, **options)
    calls = [step for step in steps if step.name != "free"]
    return len(calls), sum(step.wrong is not None for step in calls), len(steps) - len(calls)


@pytest.mark.ranks(4, launchers=NATURAL)
@pytest.mark.routine_under("torchrun", *(() if USES_SHARED_MEMORY else ("mpirun", "horovodrun-mpi")))
def test_a_slice_of_the_soak():
    assert min(rounds([3, 7])) > 0


@pytest.mark.soak
@pytest.mark.ranks(4, 5, 6, launchers=NATURAL, timeout=1800)
def test_soak():
    first, started = int(os.environ.get("SOAK_SEED", "0")) * 10**6 + rg.world_size() * 1000, time.monotonic()
    warm_up, before = rounds(range(first, first + 10)), held()
    operations, mismatches, frees = map(sum, zip(warm_up, rounds(range(first + 10, first + 140)), strict=True))
    if rg.rank() == 0:
        print(f" {operations} operations, {mismatches} mismatches, {frees} frees, {time.monotonic() - started:.0f} s ")
    assert operations > 20_000 / 3
    assert_flat(before, held(), memory=32 << 20)
