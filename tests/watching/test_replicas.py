"""`check_replicas`, and `--check-replicas`."""

import re

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import rankgroup as rg

from ..matrix import PYTHON
from ..starting.commands import command
from ..whole_jobs import run

on_ranks = pytest.mark.ranks(4, launchers=["torchrun", "mpirun"])


def state():
    generator = torch.Generator().manual_seed(0)
    return {
        "large": torch.randn(300, 301, generator=generator),
        "half": torch.randn(40_001, generator=generator).bfloat16()[1:],  # not aligned
        "nan": torch.full((3,), torch.nan),
        "others": [torch.tensor(True), torch.ones(0), np.arange(3.0), 3, float("nan"), "text", None],
    }


def flip(tensor, byte, bit=0):
    tensor.view(-1).view(torch.uint8)[byte] ^= 1 << bit


@on_ranks
def test_equal_bits_agree_whatever_the_strides():
    value = state()
    if rg.rank() == 1:
        value["large"] = torch.nn.Parameter(value["large"].t().contiguous().t())
    assert rg.check_replicas(value) is None
    rg.check_replicas(rg.rank() % 2, group=[3, 1])


@on_ranks
@pytest.mark.parametrize(("name", "byte"), [("large", 0), ("large", 180_007), ("large", -1), ("half", 9), ("nan", 0)])
def test_one_flipped_bit_is_named_with_its_rank(name, byte):
    value = state()
    if rg.rank() == 2:
        flip(value[name], byte, 7)
    with pytest.raises(
        rg.MismatchError, match=rf"1 of 10 leaves.\n  value\['{name}'\]: rank 2 differs from the other 3$"
    ):
        rg.check_replicas(value)
    assert rg.all_reduce(1) == 4


@on_ranks
def test_changes_that_a_plain_sum_would_miss():
    doubles = torch.arange(1.0, 2 * 1021 * 4 + 1, dtype=torch.float64)
    two_signs, swapped = doubles.clone(), doubles.clone()
    two_signs[[5, 5 + 1021]] *= -1
    swapped[[1, 2]] = doubles[[2, 1]]
    changes = [(doubles, -doubles), (doubles, two_signs), (doubles, swapped), (doubles, doubles.view(2, -1))]
    for usual, odd in [*changes, (torch.zeros(1), -torch.zeros(1)), (0.0, -0.0), ({"a": 1}, {"b": 1})]:
        with pytest.raises(rg.MismatchError, match="rank 0"):
            rg.check_replicas(odd if rg.rank() == 0 else usual)


@on_ranks
def test_a_tie_blames_nobody_and_a_refused_value_does_not_hang():
    if rg.rank() in (1, 3):
        with pytest.raises(rg.MismatchError, match=r"no value has a majority among ranks 1, 3\n  and 2 more"):
            rg.check_replicas([rg.rank()] * 7, group=[3, 1])
    with pytest.raises(rg.MismatchError if rg.rank() else TypeError, match="meta tensor"):
        rg.check_replicas(torch.ones(1, device="cpu" if rg.rank() else "meta"))


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
@pytest.mark.filterwarnings("ignore:DTensor random operators")  # torch 2.6, for any mesh on the CPU
def test_a_dtensor_stands_for_its_local_piece():
    mesh = init_device_mesh("cpu", (2, 2))
    weight = distribute_tensor(torch.arange(8.0), mesh, [Replicate(), Shard(0)])
    rg.check_replicas(weight, group=mesh.get_group(0))
    with pytest.raises(rg.MismatchError):
        rg.check_replicas(weight)


@pytest.mark.parametrize("kind", ["ddp", pytest.param("horovod", marks=pytest.mark.soak)])
def test_the_option_finds_the_first_checked_step_after_a_drift(kind):
    outcome = run(command("-n", 3, "--check-replicas", 4, "tests/programs/drifting.py", kind), PYTHON.environment())
    expected = r"after optimizer step 12: the replicas differ in 1 of 4 leaves.\n.*value\['1.bias'\]: rank 1 differs"
    assert outcome.status == 1
    assert re.search(expected, outcome.output), outcome.output
    assert outcome.output.count("alike so far") == 3
