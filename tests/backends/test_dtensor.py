"""redistribute beside torch's DTensor, and on the DTensors of real models. `full_tensor()` is the oracle."""

import itertools
import random

import pytest
import torch
from torch import nn

import rankgroup as rg

from ..layouts import FSDP_RUNS_ON_CPU, WORLD, pieces
from ..matrix import NATURAL
from ..oracle import assert_same, assert_usable, sample, tiny_limits

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")  # torch 2.6, for any mesh on the CPU
on_torch = pytest.mark.ranks(4, launchers=["torchrun"], restart=True)

HAS_UNEVEN_STRIDES = torch.__version__ >= "2.10"  # 2.6 refuses to make or gather uneven strided shards


@on_torch
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_values_and_gradients_are_dtensors(shape):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    mesh, whole, gradient = init_device_mesh("cpu", shape), sample(0, (5, 3)), sample(1, (5, 3))
    targets = [Shard(0), Shard(1), Replicate()]
    moves = itertools.product(
        *(itertools.product(each, repeat=len(shape)) for each in ([*targets, Partial()], targets))
    )
    for index, (before, after) in enumerate(moves):
        grad = [Partial() if each == Replicate() and index % 2 else each for each in after]
        src, dst = rg.Layout(mesh, before), rg.Layout(mesh, after)
        ours, theirs = (pieces(whole, src)[rg.rank()].clone().requires_grad_() for _ in range(2))
        result = rg.redistribute(ours, src, dst, grad=grad)
        spread = DTensor.from_local(theirs, mesh, before, shape=whole.shape, stride=whole.stride())
        expected = spread.redistribute(mesh, after).to_local(grad_placements=grad)
        # Older DTensors get a Partial's gradient wrong, and 2.6 raises in the backward of a move that changes nothing.
        is_oracle = torch.__version__ >= "2.13" or Partial() not in (*before, *grad)
        if is_oracle and (torch.__version__ >= "2.7" or before != after):
            for each in (result, expected):
                each.backward(pieces(gradient, rg.Layout(mesh, grad))[rg.rank()])
        assert_same([result, ours.grad], [expected.detach().clone() + 0, theirs.grad], f"{src} to {dst}, grad={grad}")

    with pytest.raises(TypeError, match="a Partial that sums"):
        rg.Layout([0, 1], Partial("max"))


def mesh_of(ranks, *names):
    """Every rank must make every mesh."""
    from torch.distributed.device_mesh import DeviceMesh

    rg.as_process_group()
    return DeviceMesh("cpu", ranks, mesh_dim_names=names or None)


def gathered(value):
    """The value with whole tensors."""
    if isinstance(value, dict):
        return {key: gathered(value[key]) for key in sorted(value)}
    if hasattr(value, "full_tensor"):
        return value.full_tensor().detach().clone() + 0
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def hand_over(value, src, dst, out):
    """Checks that each destination ends with its keys of the merged sources, and that together they have all."""
    wholes = rg.all_gather(gathered(value))
    expected = {key: each for rank in reversed(src) for key, each in wholes[rank].items()}
    assert rg.redistribute(value, src, dst, out=out) is out
    found = gathered(out) if rg.rank() in dst else {}
    assert_same(found, {key: expected[key] for key in found})
    assert set().union(*rg.all_gather(list(found))) == set(expected)


class Model(nn.Module):
    """It has tied weights, buffers, uneven shards, and a `gate` with fewer rows than there are ranks."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        hidden = 6 if HAS_UNEVEN_STRIDES else 8
        self.embedding, self.norm = nn.Embedding(5, 4), nn.BatchNorm1d(4)
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)
        self.gate, self.head = nn.Linear(4, 1), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.norm(torch.randn(3, 4))

    def forward(self, tokens):
        x = self.down(self.up(self.norm(self.embedding(tokens))).tanh())
        return self.head(x) * self.gate(x)


def parallel(seed, fsdp=None, tp=None):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = Model(seed)
    if tp is not None:
        parallelize_module(model, tp, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if fsdp is not None:
        fully_shard(model, mesh=fsdp)
    return model


def between_every_two_kinds_of_model():
    flat, square = mesh_of(WORLD), mesh_of([[0, 1], [2, 3]], "dp", "tp")

    def stage(seed, first_stage):
        state = parallel(seed, fsdp=square["tp"]).state_dict()
        return {key: each for key, each in state.items() if key.startswith(first_stage) == (rg.rank() < 2)}

    kinds = {
        "plain": ([3, 0], lambda seed: parallel(seed).state_dict()),
        "FSDP2": ([0, 1], lambda seed: parallel(seed, fsdp=square["tp"]).state_dict()),
        "FSDP2 on all": (WORLD, lambda seed: parallel(seed, fsdp=flat).state_dict()),
        "HSDP": (WORLD, lambda seed: parallel(seed, fsdp=square).state_dict()),
        "TP": ([2, 3], lambda seed: parallel(seed, tp=square["tp"]).state_dict()),
        "replicas of TP": (WORLD, lambda seed: parallel(seed, tp=square["tp"]).state_dict()),
        "FSDP2 over TP": (WORLD, lambda seed: parallel(seed, fsdp=square["dp"], tp=square["tp"]).state_dict()),
        "stages": (WORLD, lambda seed: stage(seed, ("embedding", "head", "up") if seed else ("norm", "gate"))),
    }
    sources, outs = (
        {name: make(seed) if rg.rank() in ranks else None for name, (ranks, make) in kinds.items()} for seed in (0, 1)
    )
    whole = gathered(Model(0).state_dict())
    expected = {}
    for name, (src, _) in kinds.items():
        found = gathered(sources[name]) or {}
        assert_same(found, {key: whole[key] for key in found}, name)
        for other, (dst, _) in kinds.items():
            local = {key: getattr(each, "to_local", each.detach)() for key, each in (outs[other] or {}).items()}
            if name == "plain":  # gathering is slow, so later sources are compared with what this one has left
                hand_over(sources[name], src, dst, outs[other])
                expected[other] = {key: each.clone() for key, each in local.items()}
            else:
                for each in local.values():
                    each.fill_(-1)
                rg.redistribute(sources[name], src, dst, out=outs[other])
                assert_same(local, expected[other], f"{name} to {other}")


def step(optimizer):
    """A parameter without a gradient is its own."""
    for each in optimizer.param_groups[0]["params"]:
        each.grad = each.detach().clone() if each.grad is None else each.grad
    optimizer.step()
    optimizer.zero_grad()


def a_trained_model_and_its_optimizer():
    def trained(seed, **meshes):
        model = parallel(seed, **meshes)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed, betas=(0.5 + seed / 10, 0.9), foreach=False)
        if FSDP_RUNS_ON_CPU:
            model(tokens).pow(2).sum().backward()
        step(optimizer)
        return model, optimizer

    square, tokens = mesh_of([[0, 1], [2, 3]], "dp", "tp"), torch.arange(5)
    model, optimizer = trained(0, fsdp=square["dp"], tp=square["tp"])
    other, resumed = trained(1, fsdp=mesh_of(WORLD))
    if FSDP_RUNS_ON_CPU:
        with torch.no_grad():
            other.eval()(tokens)  # this leaves its parameters gathered
    hand_over(model.state_dict(), WORLD, WORLD, other.state_dict())
    out = rg.redistribute(optimizer.state_dict(), None, None, out=resumed.state_dict())
    assert_same(gathered(resumed.state_dict()["state"]), gathered(optimizer.state_dict()["state"]))
    assert_same(out["param_groups"], optimizer.state_dict()["param_groups"])
    if FSDP_RUNS_ON_CPU:
        torch.testing.assert_close(other(tokens), model.eval()(tokens))

    whole = rg.redistribute(model.state_dict(), None, rg.Layout([2], rg.Replicate()))
    expected = gathered(model.state_dict())
    if rg.rank() == 2:
        assert_same(gathered(whole), expected)
        assert list(whole) == list(model.state_dict())


def the_optimizers_of_stages():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard

    def state(names, lr):
        model = nn.ModuleDict({name: nn.Linear(3, 5) for name in names})
        fully_shard(model[names[0]], mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), lr=lr, foreach=False)
        step(optimizer)
        return get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))

    mesh, stage = mesh_of([[0, 1], [2, 3]], "stage", "dp")["dp"], rg.rank() // 2
    hand_over(state(["ab", "c"][stage], 0.1), WORLD, WORLD, state(["a", "cb"][stage], 0.2))


def between_random_layouts(count):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    rng = random.Random(0)
    meshes = [mesh_of(each) for each in (WORLD, [[0, 1], [2, 3]], [[0, 2], [1, 3]], [1, 2, 3], [[[0, 1]], [[2, 3]]])]

    def spread(whole, may_be_partial):
        mesh = rng.choice(meshes)
        choices = [Replicate(), *map(Shard, range(whole.ndim)), *[Partial()] * may_be_partial]
        placements = [rng.choice(choices) for _ in range(mesh.ndim)]
        layout, dim = rg.Layout(mesh, placements), rng.randrange(whole.ndim or 1)
        is_strided = (
            mesh.ndim == 2 and whole.ndim and (HAS_UNEVEN_STRIDES or whole.shape[dim] % 4 == 0) and rng.random() < 0.5
        )
        if is_strided:  # as FSDP2 cuts what tensor parallelism has cut
            layout, placements = (
                rg.Layout(mesh.mesh.T, [Shard(dim)] * 2),
                [_StridedShard(dim, split_factor=2), Shard(dim)],
            )
        if mesh.get_coordinate() is None:
            return None
        if is_strided or any(each.is_partial() for each in placements):  # distribute_tensor cannot make these
            local = pieces(whole, layout)[rg.rank()].contiguous()
            return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
        return distribute_tensor(whole, mesh, placements)

    value, out = {}, {}
    for n in range(count):
        shape = [rng.choice([1, 2, 4, 7, 8, 13]) for _ in range(rng.randrange(4))]
        value[n], out[n] = spread(sample(n, shape), True), spread(torch.zeros(shape), False)
    value, out = ({n: each for n, each in side.items() if each is not None} for side in (value, out))
    with tiny_limits(chunk=4000):
        hand_over(value, WORLD, WORLD, out)


@on_torch
def test_between_every_two_kinds_of_model():
    between_every_two_kinds_of_model()


@on_torch
def test_a_trained_model_and_its_optimizer():
    a_trained_model_and_its_optimizer()
    the_optimizers_of_stages()


@on_torch
def test_between_random_layouts():
    between_random_layouts(25)


@pytest.mark.soak
@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_models_and_many_layouts_on_every_backend():
    between_every_two_kinds_of_model()
    a_trained_model_and_its_optimizer()
    the_optimizers_of_stages()
    between_random_layouts(400 if rg.backend() != "horovod" else 60)


@on_torch
def test_gradients_layouts_and_refusals():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    me, square, whole = rg.rank(), mesh_of([[0, 1], [2, 3]]), sample(0, (8, 3))
    columns, blank = rg.Layout([3, 1], rg.Shard(1)), torch.zeros_like(whole)
    wanted = pieces(whole, columns).get(me, whole.new_empty(0))
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    for placements in (strided, [Replicate(), Shard(1)]):
        x = distribute_tensor(whole, square, placements).requires_grad_()
        result = rg.redistribute(x, square, columns)
        assert_same(result, wanted)
        result.pow(2).sum().backward()
        assert_same(gathered(x.grad), 2 * whole)
    addend = (whole / 4).requires_grad_()
    rg.redistribute(DTensor.from_local(addend, square, [Partial()] * 2), None, columns).pow(2).sum().backward()
    if torch.__version__ >= "2.13":  # older DTensors divide a Partial's gradient
        assert_same(addend.grad, 2 * whole)

    # One whole replica is enough, and a Layout may say what the DTensor says.
    rows = distribute_tensor(whole, square, [Replicate(), Shard(0)])
    for src in ([2, 3], rg.Layout([2, 3], rg.Shard(0)), rg.Layout(square, rows.placements)):
        assert_same(rg.redistribute(rows, src, rg.Layout(None, rg.Replicate())), whole)
    pending = rows.redistribute(placements=[Replicate()] * 2, async_op=True)
    assert_same(rg.redistribute(pending, None, columns), wanted)
    out = distribute_tensor(blank, square, strided)
    rg.redistribute(whole.cpu().double(), [1], rg.Layout([[0, 2], [1, 3]], [rg.Shard(0)] * 2), out=out)
    assert_same(gathered(out), whole)

    def placed(local, *placements):
        return {"w": DTensor.from_local(local, square, placements, shape=whole.shape, stride=whole.stride())}

    refusals = [
        ({"w": out}, rg.Layout(square, [Shard(0)] * 2), ValueError, r"lies on \[\[0, 2\], \[1, 3\]\] .* plain group"),
        (placed(whole, Partial(), Replicate()), rg.Layout(None, rg.Replicate()), ValueError, "but the Layout says"),
        (placed(whole, Partial("max"), Replicate()), None, TypeError, "redistribute.. it to Replicate"),
        (placed(whole[:4], strided[0], Replicate()), None, ValueError, "several separate slices"),
        (placed(whole[:3], Shard(0), Replicate()), None, ValueError, r"where its placements give \[4, 3\]"),
        ({"w": rows}, [0, 2], rg.MismatchError, "also has pieces on ranks 1, 3; each of those must be in src"),
    ]
    for value, src, error, words in refusals:
        with pytest.raises(error, match=rf"{words}.* \(at value\['w'\]\)"):
            rg.redistribute(value, src, None, out={"w": blank})
    with pytest.raises(rg.MismatchError, match=r"pieces on rank 3; each of those must be in dst.* \(at out\[0\]\)"):
        rg.redistribute([whole], None, [0, 1, 2], out=[out])
    with pytest.raises(ValueError, match=r"Partial describes a source.* \(at out\['w'\]\)"):
        rg.redistribute({"w": whole}, None, None, out=placed(blank, Partial(), Replicate()))
    with pytest.raises(TypeError, match="pass the DTensors themselves"):
        rg.Layout(square, strided)
    assert_same(blank, torch.zeros_like(whole))
    assert_usable()
