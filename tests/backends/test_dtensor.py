"""redistribute beside torch's DTensor, for every move that it can make."""

import itertools

import pytest
import torch

import rankgroup as rg

from ..layouts import pieces
from ..oracle import assert_same, sample


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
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
