"""The examples that train, each against the same model in one process."""

import pytest
import torch
from torch import nn

import rankgroup as rg
from examples import pipeline

pytestmark = pytest.mark.ranks(1, 4)


def test_the_pipeline_has_the_losses_and_gradients_of_the_whole_model():
    whole = nn.Sequential(*map(pipeline.Stage, range(pipeline.STAGES))).to(rg.device())
    optimizer, expected = torch.optim.SGD(whole.parameters(), lr=0.5), []
    for step in range(pipeline.STEPS):
        optimizer.zero_grad()
        losses = [whole(batch)["loss"] for batch in pipeline.microbatches(step)]
        sum(losses).backward()
        expected.append(sum(losses).item())
        optimizer.step()

    stages, losses = pipeline.main()
    assert len({pipeline.microbatches(step)[0]["x"].shape for step in range(pipeline.STEPS)}) == pipeline.STEPS
    assert rg.broadcast(losses, rg.world_size() - 1) == pytest.approx(expected, rel=1e-5)
    gradients = [each for part in rg.all_gather([p.grad for p in stages.parameters()]) for each in part]
    torch.testing.assert_close(gradients, [p.grad for p in whole.parameters()])
