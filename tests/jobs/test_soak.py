"""Seeded random traffic on 4 to 6 ranks, with every result checked and resources counted."""

import os
import random
import time

import pytest

import rankgroup as rg

from ..harness.setups import NATURAL
from ..oracle import reducible
from ..resources import Held, assert_flat, held
from ..steps import NAMES, Step, ops_for, run_steps

STEPS_A_ROUND = 50


def random_steps(seed, size):
    rng = random.Random(seed)
    groups = [rng.sample(range(size), rng.randint(2, size)) for _ in range(4)]
    for _ in range(STEPS_A_ROUND):
        name, members = rng.choice(NAMES[:-1] * 3 + ["free"]), rng.choice(groups)
        ranks = rng.sample(members, len(members))
        op = rng.choice(ops_for(name, len(ranks)))
        leaves = [(rng.choice([0, 1, 9, 40, 400]), rng.choice(reducible(op))) for _ in range(rng.randint(1, 2))]
        async_on = {rank for rank in ranks if rng.random() < 0.5}
        slow = rng.choice(ranks) if rng.random() < 0.01 else None
        wrong = rng.choice(ranks) if rng.random() < 0.04 else None
        yield Step(name, ranks, rng.choice(ranks), op, leaves, rng.randrange(1000), async_on, slow, wrong)


def rounds(seeds):
    """Returns how many operations, mismatches and frees there were, each counted once and not once a member."""
    steps = []
    for seed in seeds:
        steps += (latest := list(random_steps(seed, rg.world_size())))
        run_steps(latest)
    calls = [step for step in steps if step.name != "free"]
    return len(calls), sum(step.wrong is not None for step in calls), len(steps) - len(calls)


def count_resources():
    return tuple(held())


def soak(job, count):
    first = int(os.environ.get("SOAK_SEED", "0")) * 10**6 + job.size * 1000
    started, totals = time.monotonic(), []
    for batch in range(0, count, 10):
        seeds = range(first + batch, first + min(batch + 10, count))
        totals.append(job.call(rounds, {"seeds": seeds}, init={}, timeout=300)[0])
        if batch == 0:
            before = job.call(count_resources, init={})
    operations, mismatches, frees = map(sum, zip(*totals, strict=True))
    print(f" {operations} operations, {mismatches} mismatches, {frees} frees, {time.monotonic() - started:.0f} s ")
    return operations, before


@pytest.mark.ranks(4, setups=NATURAL)
def test_a_slice_of_the_soak(job):
    assert min(job.call(rounds, {"seeds": range(2)}, init={})[0]) > 0


@pytest.mark.soak
@pytest.mark.ranks(4, 5, 6, setups=NATURAL)
def test_soak(job):
    operations, before = soak(job, 140)
    assert operations > 20_000 / 3
    for earlier, later in zip(before, job.call(count_resources, init={}), strict=True):
        assert_flat(Held(*earlier), Held(*later), memory=32 << 20)
