"""ignite.distributed on rankgroup: the numbers of one process that sees all the data."""

import pytest
import torch
from torch import nn

import rankgroup as rg

from ..matrix import NATURAL
from ..oracle import assert_same, sample
from ..resources import assert_flat, held

pytestmark = [
    pytest.mark.ranks(1, 4, launchers=NATURAL, restart=True),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # from importing Ignite
    pytest.mark.tools,
]


def installed():
    import ignite.distributed as idist

    from rankgroup.integrations.ignite import install

    install()
    return idist


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
@pytest.mark.routine_under("python", "torchrun", "mpirun")
def test_calls_on_groups_work_and_leave_nothing():
    idist, me = installed(), rg.rank()
    idist.sync()
    assert (idist.model_name(), idist.get_rank(), idist.get_world_size()) == ("rankgroup", me, 4)
    assert idist.get_nnodes() * idist.get_nproc_per_node() == 4
    assert idist.get_node_rank() * idist.get_nproc_per_node() + idist.get_local_rank() == me

    def use():
        assert idist.all_reduce(torch.tensor(me + 1.0), group=[0, 1]) == (3 if me < 2 else me + 1)
        assert idist.all_gather(me, group=[3, 1]) == ([1, 3] if me % 2 else me)

    use()
    before = held()
    for _ in range(20):
        use()
    assert_flat(before, held(), memory=3 << 20)
    assert (idist.all_reduce(0.5 if me else 0), idist.all_reduce(me == 2, "OR")) == (1.5, True)
    assert idist.all_reduce(torch.tensor([me == 2]), group=[me, me ^ 1]) == (me >= 2)
    assert idist.all_gather(me, group=torch.distributed.GroupMember.NON_GROUP_MEMBER) == me
    assert idist.all_gather("x" * (me + 1)) == ["x", "xx", "xxx", "xxxx"]
    assert idist.all_gather({"rank": me}, group=idist.new_group([2, 0])) == (
        {"rank": me} if me % 2 else [{"rank": 0}, {"rank": 2}]
    )
    assert idist.broadcast("text" if me == 1 else None, src=1, safe_mode=True) == "text"
    assert_same(idist.broadcast(sample(me, (2,)), src=2), sample(2, (2,)))
    idist.barrier()
    idist.finalize()
    assert not rg.is_initialized()


def test_engines_and_metrics():
    idist = installed()
    from ignite.engine import create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Accuracy, ConfusionMatrix, EpochMetric, Loss

    def fresh():
        torch.manual_seed(0)
        return nn.Linear(4, 3)

    inputs, labels = sample(0, (3, 8, 4)) / 30, sample(1, (3, 8), torch.uint8).long() % 3
    whole, loss = fresh(), nn.CrossEntropyLoss()
    for x, y in zip(inputs, labels, strict=True):
        whole.zero_grad()
        loss(whole(x), y).backward()
        torch.optim.SGD(whole.parameters(), lr=0.5).step()

    mine = list(zip(*(each.chunk(rg.world_size(), 1)[rg.rank()] for each in (inputs, labels)), strict=True))
    model = idist.auto_model(fresh())
    create_supervised_trainer(model, idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.5)), loss).run(mine)
    torch.testing.assert_close(list(model.parameters()), list(whole.parameters()))

    median = EpochMetric(lambda scores, _: scores.median())
    metrics = {"accuracy": Accuracy(), "loss": Loss(loss), "confusion": ConfusionMatrix(3), "median": median}
    found = create_supervised_evaluator(model, metrics).run(mine).metrics
    scores, truth = whole(inputs.flatten(0, 1)).detach(), labels.flatten()
    assert found.pop("confusion").flatten().tolist() == (3 * truth + scores.argmax(1)).bincount(minlength=9).tolist()
    accuracy = (scores.argmax(1) == truth).float().mean().item()
    assert found == pytest.approx(
        {"accuracy": accuracy, "loss": loss(scores, truth).item(), "median": scores.median().item()}, rel=1e-5
    )
