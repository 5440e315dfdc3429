"""The examples that train, each against the same model in one process."""

import pytest
import torch
from torch import nn

import rankgroup as rg
from examples import contrastive_loss, hand_over_weights, pipeline, tensor_parallel, train_ddp

from ..layouts import FSDP_RUNS_ON_CPU
from ..matrix import NATURAL

pytestmark = pytest.mark.ranks(1, 4, launchers=NATURAL)
needs_fsdp = pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="this version of torch cannot run FSDP2 on a CPU")


def trained(model, steps, loss_at):
    """Yields each step's loss, once that step is taken."""
    optimizer = torch.optim.SGD(model.to(rg.device()).parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_pipeline():
    whole = nn.Sequential(*map(pipeline.Stage, range(pipeline.STAGES)))
    expected = list(trained(whole, pipeline.STEPS, lambda n: sum(whole(b)["loss"] for b in pipeline.microbatches(n))))
    stages, losses = pipeline.main()
    assert len({pipeline.microbatches(step)[0]["x"].shape for step in range(pipeline.STEPS)}) == pipeline.STEPS
    assert rg.broadcast(losses, rg.world_size() - 1) == pytest.approx(expected, rel=1e-5)
    gradients = [each for part in rg.all_gather([p.grad for p in stages.parameters()]) for each in part]
    torch.testing.assert_close(gradients, [p.grad for p in whole.parameters()])


def reconstruction(model, batch):
    return lambda step: nn.functional.mse_loss(model(batch(step)), batch(step))


def test_tensor_parallel():
    whole = tensor_parallel.whole_model()
    expected = list(trained(whole, tensor_parallel.STEPS, reconstruction(whole, tensor_parallel.batch)))
    model, losses = tensor_parallel.main()
    assert losses == pytest.approx(expected, rel=1e-5)
    tp = rg.Mesh({"dp": -1, "tp": min(rg.world_size(), 2)})["tp"]
    share = nn.Sequential(whole[0], tensor_parallel.ParallelMLP(whole[1], whole[3], tp))
    torch.testing.assert_close(model.state_dict(), share.state_dict())


def test_contrastive_loss():
    def loss_at(step):
        queries, keys = whole(contrastive_loss.views(step))
        return nn.functional.cross_entropy(queries @ keys.T, torch.arange(len(keys), device=rg.device()))

    whole = contrastive_loss.encoder()
    expected = list(trained(whole, contrastive_loss.STEPS, loss_at))
    model, losses = contrastive_loss.main()
    assert losses == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"], restart=True)
@needs_fsdp
def test_hand_over_weights():
    whole, steps, batch = hand_over_weights.whole_model(), hand_over_weights.STEPS, hand_over_weights.batch
    expected = [whole(batch(steps)) for _ in trained(whole, steps, reconstruction(whole, batch))]
    torch.testing.assert_close(hand_over_weights.main(), expected if rg.rank() >= 2 else [])


@pytest.mark.soak
@needs_fsdp
@pytest.mark.ranks(4, launchers=["horovodrun-gloo", "horovodrun-mpi"], restart=True)
def test_hand_over_weights_on_horovod():
    test_hand_over_weights()


@pytest.mark.ranks(1, 4, launchers=NATURAL, restart=True)
def test_train_ddp():
    whole = train_ddp.whole_model()
    list(trained(whole, train_ddp.STEPS, reconstruction(whole, train_ddp.batch)))
    models = train_ddp.main()
    assert len(models) == (2 if rg.rank() % 2 or rg.world_size() == 1 else 1)
    torch.testing.assert_close([each.state_dict() for each in models], [whole.state_dict()] * len(models))
