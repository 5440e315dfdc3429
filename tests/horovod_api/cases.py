"""Programs for 4 ranks whose results must be the same on real Horovod and on ours.

`python -m tests.horovod_api.cases FOLDER` runs them on whatever `horovod.torch` is, and saves each rank's results.
"""

import copy
import inspect
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

CASES = {}

DTYPES = [torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]


def case(function):
    CASES[function.__name__] = function
    return function


def values(hvd, *shape, dtype=torch.float32, seed=0):
    """Small whole numbers, so that no order of adding rounds."""
    generator = torch.Generator().manual_seed(100 * seed + hvd.rank())
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def raised(hvd, action):
    try:
        action()
    except (hvd.HorovodInternalError, ValueError, AssertionError, NotImplementedError) as error:
        return "HorovodInternalError" if isinstance(error, hvd.HorovodInternalError) else type(error).__name__
    return "nothing"


def with_gradients(hvd, operation, *shapes):
    inputs = [values(hvd, *shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    outputs = operation(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [*outputs]
    sum((each * values(hvd, *each.shape, seed=9)).sum() for each in outputs).backward()
    return [each.detach() for each in outputs], [each.grad for each in inputs]


@case
def signatures(hvd):
    def parameters(function):
        plain = (type(None), bool, int, float)
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.default if isinstance(each.default, plain) else "") for each in found]

    kinds = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter")
    names = [name for name in dir(hvd) if any(kind in name for kind in kinds)]
    names += ["DistributedOptimizer", "SyncBatchNorm", "ProcessSet", "barrier", "join", "poll", "synchronize"]
    names += ["start_timeline", "stop_timeline", "add_process_set", "remove_process_set"]
    ops = [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product]
    return {name: parameters(getattr(hvd, name)) for name in names}, ops


@case
def queries(hvd):
    built = [type(getattr(hvd, f"{name}_built")()) for name in ("mpi", "gloo", "nccl", "ddl", "ccl", "cuda", "rocm")]
    places = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
    return places, [each.__name__ for each in built], hvd.is_initialized(), hvd.mpi_enabled() != hvd.gloo_enabled()


@case
def allreduce(hvd):
    results = {}
    for dtype in DTYPES:
        for op in (None, hvd.Sum, hvd.Average, hvd.Min, hvd.Max, hvd.Product):
            x = values(hvd, 3, 5, dtype=dtype)
            results[str(dtype), op] = hvd.allreduce(x, op=op), x
        results[str(dtype), "scaled"] = hvd.allreduce(x, op=hvd.Sum, prescale_factor=1.5, postscale_factor=0.5)
        results[str(dtype), "scaled average"] = hvd.allreduce(x, prescale_factor=2, postscale_factor=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        results["average"] = hvd.allreduce(x, False), hvd.allreduce(x, True)
    results["0-d"] = hvd.allreduce(torch.tensor(float(hvd.rank())))
    results["compressed"] = hvd.allreduce(torch.full((3,), 1.0001), compression=hvd.Compression.fp16)
    results["in place"] = hvd.allreduce_(x) is x, x
    xs = [values(hvd, size, seed=size) for size in (1, 4, 70_000)]
    results["grouped"] = hvd.grouped_allreduce(xs, op=hvd.Sum), [*hvd.grouped_allreduce_(xs)], xs
    return results


@case
def moves(hvd):
    rank, results = hvd.rank(), {}
    for dtype in DTYPES:
        x = values(hvd, 8, 2, dtype=dtype)
        results[str(dtype)] = [
            hvd.allgather(x[:rank]),
            hvd.grouped_allgather([x[rank:], x[0]]),
            hvd.broadcast(x, 2),
            hvd.alltoall(x),
            hvd.alltoall(x, [rank, 0, 5 - rank, 3]),
            hvd.alltoall(x, torch.tensor([2, 2, 3, 1], dtype=torch.int32)),
            hvd.reducescatter(x[:6]),
            hvd.reducescatter(x[:5], op=hvd.Sum, prescale_factor=2.0, postscale_factor=3.0),
            hvd.grouped_reducescatter([x, x[:7]], op=hvd.Sum),
            x.clone(),
            hvd.broadcast_(x, 1) is x,
            x,
        ]
    return results


@case
def names_match_in_any_order(hvd):
    def x(seed):
        return values(hvd, 4, 2, seed=seed)

    starts = [
        lambda: hvd.allreduce_async(x(0), name="a"),
        lambda: hvd.allreduce_async_(x(1), name="b", op=hvd.Max),
        lambda: hvd.allreduce_async(x(2).long(), name="c"),
        lambda: hvd.grouped_allreduce_async([x(3), x(4)], name="d"),
        lambda: hvd.grouped_allreduce_async_([x(5), x(6)], name="e"),
        lambda: hvd.allgather_async(x(7), name="a"),
        lambda: hvd.grouped_allgather_async([x(8), x(9)], name="f"),
        lambda: hvd.broadcast_async(x(10), 1, name="a"),
        lambda: hvd.broadcast_async_(x(11), 3, name="g"),
        lambda: hvd.alltoall_async(x(12), name="a"),
        lambda: hvd.reducescatter_async(x(13), name="a"),
        lambda: hvd.grouped_reducescatter_async([x(14), x(15)], name="h"),
    ]
    order = torch.randperm(len(starts), generator=torch.Generator().manual_seed(hvd.rank())).tolist()
    handles = {index: starts[index]() for index in order}
    while not hvd.poll(handles[0]):
        pass
    results = {index: hvd.synchronize(handles[index]) for index in sorted(handles)}
    return results, hvd.synchronize(handles[0]), {type(handle).__name__ for handle in handles.values()}


@case
def gradients(hvd):
    rank = hvd.rank()
    return [
        with_gradients(hvd, hvd.allreduce, (3,)),
        with_gradients(hvd, lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0, postscale_factor=0.25), (3,)),
        with_gradients(hvd, lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), (3,)),
        with_gradients(hvd, lambda *xs: hvd.grouped_allreduce([*xs]), (3,), (2, 2)),
        with_gradients(hvd, lambda x: hvd.allgather(x).mul_(2), (rank + 1, 2)),
        with_gradients(hvd, lambda *xs: hvd.grouped_allgather([*xs]), (rank + 1, 2), (4 - rank,)),
        with_gradients(hvd, lambda x: hvd.broadcast(x, 2), (3,)),
        with_gradients(hvd, hvd.alltoall, (8, 2)),
        with_gradients(hvd, lambda x: hvd.alltoall(x, [rank, 1, 4 - rank, 3])[0], (8, 2)),
        with_gradients(hvd, hvd.reducescatter, (6, 2)),
        with_gradients(hvd, lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2.0), (6, 2)),
        with_gradients(hvd, lambda *xs: hvd.grouped_reducescatter([*xs], op=hvd.Sum), (6, 2), (4,)),
    ]


@case
def sparse(hvd):
    x = torch.sparse_coo_tensor([[0, hvd.rank(), 4]], values(hvd, 3, 2), (5, 2), check_invariants=True)
    results = [hvd.sparse_allreduce_async(x, f"sparse{op}", op)() for op in (hvd.Sum, hvd.Average)]
    return [(each.is_sparse, each.to_dense()) for each in results]


@case
def objects(hvd):
    mine = {"rank": hvd.rank(), "items": [Path("a"), (1.5, None), torch.ones(hvd.rank())]}
    hvd.barrier()
    return hvd.broadcast_object(mine, 2), hvd.broadcast_object(mine) is mine, hvd.allgather_object(mine)


def gradients_on_a_process_set(hvd):
    odd, even = hvd.add_process_set([1, 3]), hvd.add_process_set([0, 2])
    own = odd if odd.included() else even
    gathered = with_gradients(hvd, lambda x: hvd.allgather(x, process_set=own), (1 + hvd.rank(),))
    scattered = with_gradients(hvd, lambda x: hvd.reducescatter(x, op=hvd.Sum, process_set=own), (3,))
    return gathered, scattered, hvd.remove_process_set(even), hvd.remove_process_set(odd)


@case
def process_sets(hvd):
    """Horovod numbers unnamed operations across all sets, so from here on the cases give names."""
    gradients = gradients_on_a_process_set(hvd)
    odd, most = hvd.add_process_set([3, 1]), hvd.add_process_set(hvd.ProcessSet(range(3)))
    unregistered, x = hvd.ProcessSet([2, 0]), values(hvd, 6)
    results = [str(each) for each in (odd, most, unregistered, hvd.global_process_set)]
    results += [unregistered.size(), unregistered.rank(), unregistered.included(), hvd.global_process_set.rank()]
    for each in (odd, most):
        results += [each.size(), each.included(), raised(hvd, each.rank)]
        if each.included():
            results += [
                each.rank(),
                hvd.allreduce(x, name="x", process_set=each),
                hvd.allgather(x, name="x", process_set=each),
                hvd.broadcast(x, 1, name="x", process_set=each),
                hvd.alltoall(x, name="x", process_set=each),
                hvd.reducescatter(x, name="x", process_set=each),
                hvd.broadcast_object(hvd.rank(), 1, process_set=each),
            ]
            hvd.barrier(each)
        hvd.allreduce(x, name="between the sets")
    results += [raised(hvd, lambda: hvd.add_process_set([1, 3])), raised(hvd, lambda: hvd.ProcessSet([0.5]))]
    results += [hvd.remove_process_set(each) for each in (odd, odd, hvd.global_process_set)]
    again = hvd.add_process_set([0, 3])
    results += [odd.process_set_id, again.process_set_id, hvd.remove_process_set(again), hvd.remove_process_set(most)]
    return gradients, results


@case
def join(hvd):
    results = [hvd.allreduce(values(hvd, 3, seed=step) + 4, name="step") for step in range(1 + hvd.rank())]
    results += [hvd.allreduce(values(hvd, 2), name="last", op=hvd.Sum)] if hvd.rank() == 3 else []
    return results, hvd.join()


@case
def errors(hvd):
    rank, x = hvd.rank(), torch.ones(4, 2)
    actions = [
        lambda: hvd.allreduce(torch.ones(1 + rank), name="shapes"),
        lambda: hvd.allreduce(x.double() if rank else x, name="dtypes"),
        lambda: hvd.allreduce(x, name="factors", prescale_factor=1.0 + rank),
        lambda: hvd.allgather(torch.ones(2, 1 + rank), name="columns"),
        lambda: hvd.broadcast(x, rank, name="roots"),
        lambda: hvd.reducescatter(torch.ones(4 + rank), name="rows"),
        lambda: hvd.alltoall(x[:3], name="uneven"),
        lambda: hvd.alltoall(x, [4, 4, 4, 4], name="too many"),
        lambda: hvd.allreduce(x, average=True, op=hvd.Sum, name="both"),
        lambda: hvd.broadcast_parameters(x, 0),
        lambda: hvd.broadcast_optimizer_state(torch.optim.LBFGS([x]), 0),
        lambda: hvd.SyncBatchNorm(2)._check_input_dim(x[0]),
    ]
    model = nn.Linear(2, 2)
    for options in [
        {"named_parameters": model.parameters()},
        {"named_parameters": [("w", model.weight)]},
        {"named_parameters": [("w", model.weight), ("w", model.bias)]},
        {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
        {"groups": -1},
        {"backward_passes_per_step": 0},
    ]:
        actions.append(lambda o=options: hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), **o))
    outcomes = [raised(hvd, action) for action in actions]

    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
    model(x).sum().backward()
    outcomes += [raised(hvd, optimizer.zero_grad), raised(hvd, model(x).sum().backward)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the gradient of bias was changed")  # by the second backward
        optimizer.step()
    return outcomes, hvd.allreduce(x, name="still usable")


class Branches(nn.Module):
    """Each rank runs the branches in an order of its own, and leaves one out."""

    def __init__(self, rank):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.never_used, self.frozen = nn.Linear(3, 3), nn.Linear(3, 1).requires_grad_(False)
        self.order = [(rank + step) % 4 for step in range(3)]

    def forward(self, x):
        for index in self.order:
            x = self.branches[index](x).tanh()
        return self.frozen(x)


def layers(rank):
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))


def train(hvd, make_optimizer, *, step=None, passes=1, groups=None, build=Branches, **options):
    torch.manual_seed(hvd.rank())
    model = build(hvd.rank())
    inner = make_optimizer(model.parameters())
    groups = [[*model.parameters()][1:4]] if groups == "listed" else groups
    optimizer = hvd.DistributedOptimizer(
        inner, model.named_parameters(), backward_passes_per_step=passes, groups=groups, **options
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        losses = [model(torch.randn(5, 3)).square().mean() for _ in range(passes)]
        if step:
            step(model, optimizer, losses[0])
        else:
            for loss in losses:
                loss.backward()
            optimizer.step()
        scheduler.step()
    is_same_class = isinstance(optimizer, type(inner)) and type(optimizer).__name__ == type(inner).__name__
    return dict(model.state_dict()), optimizer.state_dict(), is_same_class


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


@case
def training(hvd):
    return [
        train(hvd, sgd),
        train(hvd, lambda parameters: torch.optim.AdamW(parameters, lr=0.01 * (1 + hvd.rank()))),
        train(hvd, sgd, passes=3),
        train(hvd, sgd, op=hvd.Sum),
        train(hvd, sgd, gradient_predivide_factor=2.0),
        train(hvd, sgd, groups=2, build=layers),  # Horovod hangs if a group's gradients are missing on some ranks
        train(hvd, sgd, groups="listed", build=layers),
    ]


@case
def training_with_clipping_and_amp(hvd):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    overflows = iter([False, hvd.rank() == 2, False, False])

    def step(model, optimizer, loss):
        scaler.scale(loss * (torch.inf if next(overflows) else 1)).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()

    return train(hvd, sgd, step=step), scaler.get_scale()


@case
def training_with_compression(hvd):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), compression=hvd.Compression.fp16)
    (weight * (hvd.rank() + 1.0001)).sum().backward()
    optimizer.step()
    return weight.detach(), weight.grad


@case
def training_sparse_embeddings(hvd):
    results = []
    for as_dense in (False, True):
        torch.manual_seed(0)
        model = nn.Embedding(6, 2, sparse=True)
        inner = torch.optim.SGD(model.parameters(), lr=0.5)
        optimizer = hvd.DistributedOptimizer(inner, model.named_parameters(), sparse_as_dense=as_dense)
        for step in range(2):
            optimizer.zero_grad()
            model(torch.tensor([step, hvd.rank(), 5])).square().sum().backward()
            optimizer.step()
        results.append((model.weight.detach(), model.weight.grad.is_sparse))
    return results


@case
def training_on_a_process_set(hvd):
    pair = hvd.add_process_set([1, 2])
    results = train(hvd, sgd, process_set=pair)[0]
    hvd.allreduce(torch.ones(1), name="done")
    hvd.remove_process_set(pair)
    return results


@case
def resuming_from_a_checkpoint(hvd):
    torch.manual_seed(hvd.rank())
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.5, 0.9 - hvd.rank() / 10))
    if hvd.rank() == 3:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    hvd.broadcast_parameters(list(model.named_parameters()), 3)
    hvd.broadcast_optimizer_state(optimizer, 3)
    return dict(model.state_dict()), copy.deepcopy(optimizer.state_dict())


def assert_same(ours, theirs, place="result"):
    assert type(ours) is type(theirs), place
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, msg=lambda problem: f"{place}: {problem}\n{ours}\n{theirs}")
    elif isinstance(ours, dict | list | tuple):
        keys, their_keys = ({*each} if isinstance(each, dict) else range(len(each)) for each in (ours, theirs))
        assert keys == their_keys, place
        for key in keys:
            assert_same(ours[key], theirs[key], f"{place}[{key!r}]")
    else:
        assert ours == theirs, f"{place}: {ours!r} and {theirs!r}"


if __name__ == "__main__":
    import horovod.torch

    horovod.torch.init(process_sets="dynamic")
    for name, body in CASES.items():
        torch.save(body(horovod.torch), Path(sys.argv[1], f"{name}-{horovod.torch.rank()}.pt"))
