"""`BatchSampler`, and the arguments of `elastic` and `keep`."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rankgroup as rg
import rankgroup.integrations.horovod as hvd
from rankgroup.integrations._elastic.commits import Commit

from ..internals import current


def samplers(ranks, *arguments, **options):
    for rank in range(ranks):
        with mock.patch.object(current, "job", return_value=SimpleNamespace(rank=rank, size=ranks)):
            sampler = rg.BatchSampler(*arguments, **options)
        yield sampler


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 7), st.integers(0, 9), st.booleans())
def test_a_global_batch_depends_only_on_the_step_and_its_mean_is_exact(size, batch, ranks, start, shuffle):
    (alone,) = samplers(1, size, batch, epochs=2, shuffle=shuffle, seed=-3)
    whole, several = [*alone], [*samplers(ranks, size, batch, epochs=2, start=start, shuffle=shuffle, seed=-3)]
    for epoch in whole[: alone.steps_per_epoch], whole[alone.steps_per_epoch :]:
        assert sorted(index for each in epoch for index in each) == [*range(size)]
    assert {len(each) for each in several} == {len(whole[start:])}
    for step, (expected, *shares) in enumerate(zip(whole[start:], *several, strict=True), start):
        weights = [each.weight(step) for each in several]
        assert [index for share, weight in zip(shares, weights, strict=True) if weight for index in share] == expected
        mean = sum(weight * sum(share) / len(share) for share, weight in zip(shares, weights, strict=True)) / ranks
        assert mean == pytest.approx(sum(expected) / len(expected))


@pytest.mark.parametrize(
    ("error", "words", "action"),
    [
        (TypeError, "size must be an integer, got list", lambda: rg.BatchSampler([1, 2], 1)),
        (ValueError, "batch_size must be 1 or more", lambda: rg.BatchSampler(4, 0)),
        (ValueError, "every must be a number of steps", lambda: rg.elastic(every=0)),
        (TypeError, r"elastic\(every=", lambda: rg.elastic(10)),
    ],
)
def test_bad_arguments(error, words, action):
    with pytest.raises(error, match=words):
        action()


def test_alone_the_function_runs_once_with_its_arguments_and_a_world():
    @rg.elastic
    def train(state, steps, *, scale):
        with pytest.raises(TypeError, match="keep: rate is a float"):
            state.keep(rate=0.1)
        state.keep(total=(total := torch.ones(1)))
        for _ in range(steps):
            torch.distributed.all_reduce(total)
            state.commit()
        return state.step * scale * total.item()

    try:
        assert (train(3, scale=2), train(1, scale=1), rg.world_size()) == (6, 1, 1)
    finally:
        torch.distributed.destroy_process_group()
        rg.shutdown()


def test_horovods_state_goes_back_to_its_commit():
    hvd.init()
    try:
        model, sampler = torch.nn.Linear(1, 1), hvd.elastic.ElasticSampler(range(10), seed=3)
        order, state = [*sampler], hvd.elastic.TorchState(model, sampler=sampler, losses=[])
        sampler.record_batch(0, 4)
        state.commit()
        bias = model.bias.item()
        for _ in range(2):
            model.bias.data += 1
            sampler.record_batch(1, 4)
            state.losses.append(1.0)
            state.restore()
            assert (model.bias.item(), [*sampler], state.losses, state.model) == (bias, order[4:], [], model)
        assert hvd.elastic.run(lambda state, x: x + len(state.sampler))(state, 1) == 7
    finally:
        hvd.shutdown()


def test_temporaries_are_not_taken_for_tied_weights():
    def kept(number, size):
        return SimpleNamespace(state_dict=lambda: {"x": torch.full((size,), number)})

    for size in [10, 1000, 100_000] * 50:
        (commit := Commit((0, 0), 0)).take({str(number): kept(number, size) for number in range(5)}, 0)
        assert [int(each.value["x"][0]) for each in commit.copies.values()] == [*range(5)]
