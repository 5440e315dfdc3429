"""torch's own parallel training tools, on whichever default group the 4 ranks have. Each returns what it has learnt."""

import threading
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def batch(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def train(model, steps=3, optimizer=None, replica=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(10 * step + (dist.get_rank() if replica is None else replica))).square().mean().backward()
        optimizer.step()


def weights(model):
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).detach() for each in model.parameters()]


def mesh(**shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


def sharded(on):
    from torch.distributed.fsdp import fully_shard

    model = network()
    for part in (model[0], model):
        fully_shard(part, mesh=on)
    return model


def as_it_is(model):
    return model


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def ddp(folder, prepare=as_it_is):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))  # it broadcasts the buffers
    train(prepare(model))
    return weights(model)


def ddp_with_join(folder):
    model = DistributedDataParallel(network())
    with model.join():
        train(model, steps=2 + dist.get_rank() % 2)
    return weights(model)


def ddp_with_power_sgd(folder):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    model = DistributedDataParallel(network())
    state = hooks.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, hooks.powerSGD_hook)
    train(model, steps=4)
    return weights(model)


def ddp_with_sparse_gradients(folder):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(10, 3, sparse=True))
    model(torch.tensor([0, dist.get_rank(), 9])).square().sum().backward()
    return model.module.weight.grad.to_dense()


def logging_thread(folder):
    model, group, totals = DistributedDataParallel(network()), dist.new_group(), [torch.ones(1) for _ in range(20)]
    thread = threading.Thread(target=lambda: [dist.all_reduce(each, group=group) for each in totals])
    thread.start()
    train(model, steps=10)
    thread.join()
    assert torch.cat(totals).tolist() == [4] * 20
    return weights(model)


def zero(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import warns of torch's own use of TorchScript
        from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return weights(model)


def fsdp2(folder, prepare=as_it_is):
    train(prepare(model := sharded(mesh(dp=4))))
    return weights(model)


def hsdp(folder):
    train(model := sharded(mesh(replicate=2, shard=2)))
    return weights(model)


def tensor_parallelism(folder, prepare=as_it_is):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(network(), mesh(tp=4), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(prepare(model), replica=0)
    return weights(model)


def pipelining(folder, prepare=as_it_is):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    me = dist.get_rank()
    torch.manual_seed(me)
    stage = PipelineStage(prepare(layer := nn.Linear(8, 8)), me, 4, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch(0)] * (me == 0), target=batch(1) if me == 3 else None)
    return layer.weight.grad


def checkpoint(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    on = mesh(dp=4)
    trained, loaded, received = sharded(on), sharded(on), sharded(on)
    train(trained)
    dcp.async_save(trained.state_dict(), checkpoint_id=folder / "checkpoint").result()
    dcp.load(loaded.state_dict(), checkpoint_id=folder / "checkpoint")
    whole = dict(zip(trained.state_dict(), weights(trained), strict=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(received, whole if dist.get_rank() == 0 else {}, options=options)
    torch.testing.assert_close([weights(loaded), weights(received)], [weights(trained)] * 2, rtol=0, atol=0)
    return weights(loaded)


def compiled_collectives(folder):
    import torch.distributed._functional_collectives as functional

    def step(x):
        total = functional.all_reduce(x.sin(), "sum", dist.group.WORLD)
        everyones = functional.all_gather_tensor(total * x, 0, dist.group.WORLD)
        part = functional.reduce_scatter_tensor(everyones, "sum", 0, dist.group.WORLD)
        return functional.all_to_all_single(part, None, None, dist.group.WORLD) + 1

    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of torch's own renamed functions
        return torch.compile(step, fullgraph=True, backend="aot_eager")(batch(dist.get_rank()))
