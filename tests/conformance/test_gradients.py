"""Gradients are those of the sum of all members' losses, in one process that holds every input."""

import gc
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import rankgroup as rg

from ..matrix import NATURAL, STATIC
from ..oracle import BULK, Record, assert_usable, each_op, my_groups, reduced, sample, tiny_limits

pytestmark = [pytest.mark.ranks(1, 4, launchers=NATURAL), pytest.mark.tensors]


def leaf(seed, shape, requires_grad=True, dtype=torch.float64):
    return sample(seed, shape, dtype).div(8).requires_grad_(requires_grad)


def loss_of(rank, result):
    """Another for each rank and leaf, and not linear."""
    terms = [
        ((each * sample(100 + 7 * rank + index, each.shape, each.dtype)) ** 2).real.sum()
        for index, each in enumerate(tree_leaves(result))
        if isinstance(each, torch.Tensor) and each.requires_grad
    ]
    return sum(terms)


def grads(value):
    return [each.grad for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.requires_grad]


def check(ranks, make, ours, oracle, loss=loss_of, **tolerance):
    """`ours` is a function of this member's input, and `oracle` of all inputs and a member's position."""
    inputs, mine, me = [make(rank) for rank in ranks], make(rg.rank()), ranks.index(rg.rank())
    expected = [oracle(inputs, position) for position in range(len(ranks))]
    sum(loss(rank, result) for rank, result in zip(ranks, expected, strict=True)).backward()
    result = ours(mine)
    loss(rg.rank(), result).backward()
    torch.testing.assert_close(result, expected[me], **tolerance)
    torch.testing.assert_close(grads(mine), grads(inputs[me]), **tolerance)


def chunk(tensor, count, position, dim):
    return [*tensor.chunk(count, dim), *[tensor.narrow(dim, 0, 0)] * count][position]


@pytest.mark.ranks(1, 4, groups=STATIC)
@each_op
def test_reductions(op):
    def make(rank):  # with ties, zeros and an empty leaf
        ties = torch.tensor([1.0, rank % 2, rank // 3, 2 - rank], dtype=torch.float64, requires_grad=True)
        return {"wide": leaf(rank, (2, 5)), "ties": ties, "none": leaf(0, (0, 3)), "0-d": leaf(rank, ())}

    def strided(value):
        return {**value, "wide": value["wide"].T}

    def total(inputs):
        return {key: reduced([strided(each)[key] for each in inputs], op) for key in inputs[0]}

    for ranks in my_groups():
        check(ranks, make, lambda x, g=ranks: rg.all_reduce(strided(x), op, group=g), lambda xs, _: total(xs))
        check(
            ranks,
            make,
            lambda x, g=ranks: rg.reduce_scatter(strided(x), op, dim=-1, group=g),
            lambda xs, me: {key: chunk(t, len(xs), me, -1) if t.ndim else t for key, t in total(xs).items()},
        )


@pytest.mark.parametrize(
    ("dtype", "count", "op"),
    [
        (torch.float32, BULK, "sum"),
        (torch.bfloat16, 9, "mean"),
        (torch.float16, 9, "max"),
        (torch.complex128, 9, "prod"),
    ],
    ids=str,
)
def test_other_dtypes_and_sizes(dtype, count, op):
    def linear(rank, result):
        return (result * sample(rank + 9, result.shape, dtype)).real.sum()

    def oracle(inputs, _):
        return reduced(inputs, op)

    ranks = my_groups()[0]
    check(ranks, lambda rank: leaf(rank, (count,), dtype=dtype), lambda x: rg.all_reduce(x, op), oracle, linear)


@pytest.mark.ranks(1, 4, groups=STATIC)
def test_moves():
    def ragged(rank):
        return [leaf(rank, (rank, 3)), {"row": leaf(rank + 1, (1, 3)), "label": torch.tensor([[rank] * 3])}]

    def joined(inputs, _):
        rest = {key: torch.cat([each[1][key] for each in inputs]) for key in inputs[0][1]}
        return [torch.cat([each[0] for each in inputs]), rest]

    for g in my_groups():

        def one_each(rank, g=g):
            return [ragged(rank + peer) for peer in g]

        def from_last(rank, g=g):
            return one_each(rank) if rank == g[-1] else None

        check(g, ragged, lambda x, g=g: rg.all_gather(x, group=g), lambda xs, _: xs)
        check(g, ragged, lambda x, g=g: rg.all_gather(x, dim=0, group=g), joined)
        check(g, from_last, lambda x, g=g: rg.broadcast(x, g[-1], group=g), lambda xs, _: xs[-1])
        check(g, from_last, lambda x, g=g: rg.scatter(x, g[-1], group=g), lambda xs, me: xs[-1][me])
        check(g, one_each, lambda x, g=g: rg.all_to_all(x, group=g), lambda xs, me: [each[me] for each in xs])


@pytest.mark.parametrize("name", ["broadcast", "scatter"])
def test_what_only_the_root_had_to_pass_leads_backward_on(name):
    x, size = leaf(rg.rank(), (2,)), rg.world_size()
    total = rg.all_reduce(x)
    getattr(rg, name)(total if name == "broadcast" else [total] * size).sum().backward()
    assert x.grad.tolist() == [size, size]


@pytest.mark.only_on("cpu", "cuda")  # the fake accelerator has no sparse tensors, and cannot resize storage
def test_parameters_in_records_and_gradients_of_unusual_kinds():
    size, weight = rg.world_size(), torch.nn.Parameter(torch.ones(2, 2))
    sum(each.first.sum() for each in rg.all_gather(Record(weight, None))).backward()
    rg.all_reduce(weight).sgn().sum().backward()  # zeros without memory
    torch.nn.functional.embedding(torch.tensor([0, 1]), rg.all_reduce(weight), sparse=True).sum().backward()
    rg.all_gather(weight.to(torch.float8_e4m3fn))[rg.rank()].float().sum().backward()
    (rg.broadcast(weight.to(torch.float8_e4m3fn)).float().sum() * 0).backward()
    with torch.autocast("cpu"):
        rg.reduce_scatter(weight.half().repeat(size, 1)).sum().backward()
    assert weight.grad.unique().tolist() == [3 * size + 1]


def test_tied_tensors_and_those_inside_objects():
    x = leaf(rg.rank(), (3,))
    gathered = rg.all_gather(Record(x, [x, x[::2]]))
    sum(each.first.sum() + each.second[0].sum() + each.second[1].sum() for each in gathered).backward()
    assert x.grad.tolist() == [count * rg.world_size() for count in (3, 2, 3)]


@pytest.mark.ranks(4, launchers=NATURAL)
@pytest.mark.parametrize("async_op", [False, True])
def test_members_may_differ_in_requires_grad(async_op):
    ranks = [0, 1, 2, 3]

    def make(rank):
        return [leaf(rank, (3,), rank == 2), leaf(rank + 5, (3,), False)]

    def call(function, *arguments, **options):
        result = function(*arguments, **options, async_op=async_op)
        return result.wait() if async_op else result

    for op in ("sum", "max", "prod"):
        check(
            ranks,
            make,
            lambda x, op=op: call(rg.all_reduce, x, op),
            lambda xs, _, op=op: [reduced(column, op) for column in zip(*xs, strict=True)],
        )
    check(ranks, make, lambda x: call(rg.all_gather, x), lambda xs, _: xs)
    assert [each.requires_grad for each in call(rg.all_reduce, make(rg.rank()))] == [True, False]

    # Only one member gets what requires grad, yet all must be able to run backward.
    values = [leaf(peer, (2,), (rg.rank(), peer) == (1, 3)) for peer in ranks]
    sum(each.sum() for each in call(rg.all_to_all, values)).backward()
    assert [each.tolist() for each in grads(values)] == ([[1, 1]] if rg.rank() == 1 else [])

    # Only an empty piece does.
    piece = leaf(0, (0,)) if rg.rank() == 1 else torch.ones(1, 2)
    call(rg.all_gather, piece, dim=0).sum().backward()


@pytest.mark.ranks(4, init={"checks": False}, launchers=["torchrun"])
@pytest.mark.alike_on_device
def test_also_without_checks():
    def make(rank):
        return leaf(rank, (BULK,), rank == 2)

    check([0, 1, 2, 3], make, rg.all_reduce, lambda xs, _: reduced(xs, "sum"))


def test_no_grad_counts_as_not_requiring_it():
    x = leaf(rg.rank(), (2,))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results = [rg.all_reduce(x), rg.all_gather(x, dim=0), rg.all_reduce(x, "max", async_op=True).wait()]
        assert not any(each.requires_grad for each in results)
    with torch.set_grad_enabled(rg.rank() == 0):
        work = rg.all_reduce(x, async_op=True)
    with torch.no_grad():  # the call's mode counts, not the wait's
        result = work.wait()
    result.sum().backward()
    assert (x.grad.tolist() == [rg.world_size()] * 2) if rg.rank() == 0 else (x.grad is None)


def test_async_calls_may_be_waited_for_in_any_order():
    def ours(xs):
        works = [rg.all_reduce(x, async_op=True) for x in xs]
        for index in torch.randperm(3, generator=torch.Generator().manual_seed(rg.rank())):
            works[index].wait()
        return [work.wait() for work in works]

    check(
        my_groups()[0],
        lambda rank: [leaf(rank + 4 * n, (3,)) for n in range(3)],
        ours,
        lambda xs, _: [sum(column) for column in zip(*xs, strict=True)],
    )


@pytest.mark.ranks(4, launchers=NATURAL)
def test_unused_results_count_as_zero_and_results_may_be_changed_in_place():
    check(
        [0, 1, 2, 3],
        lambda rank: [leaf(rank, (2,)), leaf(rank + 4, (3,))],
        lambda xs: [each.mul_(2) for each in rg.all_reduce(xs)],
        lambda xs, _: [2 * sum(column) for column in zip(*xs, strict=True)],
        lambda rank, result: loss_of(rank, result[rank % 2]),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def block(x):
        return rg.all_gather(rg.all_reduce(x.sin(), "max", async_op=True).wait() * x, dim=0).cos()

    def oracle(inputs, _):
        peak = reduced([x.sin() for x in inputs], "max")
        return torch.cat([peak * x for x in inputs]).cos()

    check(
        my_groups()[0], lambda rank: leaf(rank, (4,)), lambda x: checkpoint(block, x, use_reentrant=reentrant), oracle
    )


def test_second_derivatives():
    def penalty(inputs, losses):
        return sum((each**2).sum() for each in torch.autograd.grad(losses, inputs, create_graph=True))

    ranks = my_groups()[0]
    inputs, x = [leaf(rank, (3,)) for rank in ranks], leaf(rg.rank(), (3,))
    shared = reduced(inputs, "prod") + torch.cat(inputs).sum() + inputs[0]
    penalty(inputs, [loss_of(rank, shared) for rank in ranks]).backward()
    ours = rg.all_reduce(x, "prod") + rg.all_gather(x, dim=0).sum() + rg.broadcast(x)
    penalty([x], [loss_of(rg.rank(), ours)]).backward()
    torch.testing.assert_close(x.grad, inputs[rg.rank()].grad)


@pytest.mark.ranks(4, launchers=NATURAL)
def test_backward_passes_that_reach_different_calls_are_a_mismatch():
    x = leaf(0, (2,))
    results = [rg.all_reduce(x), rg.all_reduce(x)]
    with pytest.raises(rg.MismatchError, match=r"all_reduce backward #.* disagree on forward") as caught:
        results[rg.rank() == 3].sum().backward()
    assert "at test_gradients.py:" in str(caught.value)
    assert_usable()


@pytest.mark.parametrize("name", ["reduce", "gather"])
def test_backward_through_a_rooted_call_names_the_remedy(name):
    result = getattr(rg, name)(leaf(0, (2,)))
    if rg.rank() == 0:
        with pytest.raises(RuntimeError, match=f"cannot pass through {name}.* Use all_{name},"):
            loss_of(0, result).backward()
    assert_usable()


def test_nothing_is_left_to_the_garbage_collector():
    gc.disable()
    try:
        x = leaf(0, (2,)) * 2
        total = rg.all_gather(rg.all_reduce(x))[0]
        alive = [weakref.ref(x), weakref.ref(total)]
        loss = total.sum()
        del x, total
        assert [each() for each in alive] == [None, None]
        loss.backward()
        x = torch.ones(2)
        alive = weakref.ref(x.untyped_storage())
        rg.all_reduce(x, "max", async_op=True).wait()
        rg.barrier()  # by now the queue's worker has let go
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_parameter_in_a_namespace_is_joined_like_any_leaf():
    weight = torch.nn.Parameter(torch.ones(2))
    rg.all_gather(SimpleNamespace(weight=weight), dim=0).weight.sum().backward()
    assert weight.grad.tolist() == [rg.world_size()] * 2


def in_blocks(x):
    with tiny_limits():
        return rg.all_gather(x, dim=1)


def counted(x):
    """With results that have no gradient, which a transform must still let the program change."""
    total, count, array = rg.all_reduce([x, torch.tensor(1), np.float64(1)])
    return total / count.mul_(2) * float(array)


TRANSFORMED = {
    "all_reduce": lambda x: rg.all_reduce(x**2),
    "max": lambda x: rg.all_reduce(x, "max"),
    "prod": lambda x: rg.all_reduce(x, "prod"),
    "async": lambda x: rg.all_reduce(x.sin(), async_op=True).wait(),
    "counted": counted,
    "reduce_scatter": lambda x: rg.reduce_scatter(x.repeat(1, 2), dim=1),
    "all_gather": lambda x: rg.all_gather(x, dim=0),
    "all_gather in blocks": in_blocks,
    "broadcast": lambda x: rg.broadcast(SimpleNamespace(x=x * 2, data=b"x" * 5000)).x,
    "scatter": lambda x: rg.scatter([x * (n + 1) for n in range(rg.world_size())]),
    "all_to_all": lambda x: torch.cat(rg.all_to_all([x * (n + 1) for n in range(rg.world_size())])),
    "redistribute": lambda x: rg.redistribute(x, rg.Layout(None, rg.Shard(0)), rg.Layout(None, rg.Shard(1))),
}


def loss_through(name):
    return lambda x: (TRANSFORMED[name](x) ** 3).sum() * (rg.rank() + 1)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_grad_and_vjp_agree_with_backward(name):
    loss, x = loss_through(name), leaf(rg.rank(), (2, 4))
    loss(x).backward()
    found = torch.func.grad(loss)(x.detach())
    assert not found.requires_grad
    value, pull_back = torch.func.vjp(loss, x.detach())
    torch.testing.assert_close([found, *pull_back(torch.ones_like(value)), value], [x.grad, x.grad, loss(x)])


@pytest.mark.parametrize("name", ["all_reduce", "prod", "async", "all_gather in blocks", "broadcast", "redistribute"])
def test_nested_transforms_agree_with_double_backward(name):
    loss, x = loss_through(name), leaf(rg.rank(), (2, 4))
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    nested = torch.func.grad(lambda t: torch.func.grad(loss)(t).square().sum())(x.detach())
    torch.func.grad(loss)(x).square().sum().backward()
    torch.testing.assert_close([nested, x.grad], [second, second])


def test_under_a_transform_backward_reaches_what_the_function_has_captured():
    weight = leaf(rg.rank(), (2,))
    found = torch.func.grad(lambda t: (t * rg.all_reduce(weight * 2)).sum())(torch.ones(2, dtype=torch.float64))
    found.sum().backward()
    assert weight.grad.tolist() == [2 * rg.world_size()] * 2


@pytest.mark.parametrize("count", [2, BULK])
def test_under_a_transform_calls_outside_autograd_give_constants(count):
    me, size = rg.rank(), rg.world_size()

    def loss(x):
        received = rg.send_recv(x, (me + 1) % size, (me - 1) % size)
        return (x * (received + rg.all_reduce_(x.detach().bfloat16()) + rg.broadcast_(x.detach() * 1))).sum()

    assert torch.func.grad(loss)(torch.ones(count)).unique().tolist() == [size + 2]


@pytest.mark.parametrize("call", [rg.all_reduce, rg.all_reduce_, rg.all_gather], ids=lambda call: call.__name__)
def test_vmap_and_forward_mode_are_refused_by_name(call):
    x = torch.ones(2, 3)
    with pytest.raises(TypeError, match="vmap is not supported"):
        torch.vmap(call)(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # torch uses it to set up forward mode
        with pytest.raises(TypeError, match="forward-mode AD"):
            torch.func.jvp(call, (x,), (x,))
        with forward_ad.dual_level():
            with pytest.raises(TypeError, match="forward-mode AD"):
                call([forward_ad.make_dual(x, x)])
            call(x.clone())  # it has no tangent to lose
    assert_usable()


def test_a_batched_backward_is_refused_by_name_and_a_constant_under_vmap_is_not():
    x, size = leaf(0, (2,)), rg.world_size()
    with pytest.raises(TypeError, match="vmap is not supported, nor are jacrev"):
        torch.func.jacrev(rg.all_reduce)(x.detach())
    with pytest.raises(TypeError, match="vmap is not supported"):
        torch.autograd.grad(rg.all_reduce(x), x, torch.eye(2, dtype=x.dtype), is_grads_batched=True)
    torch.vmap(lambda row: row * rg.all_reduce(x))(torch.ones(3, 2)).sum().backward()
    assert x.grad.tolist() == [3 * size] * 2
