"""What results must be, worked out by plain torch in one process, and the means to compare them exactly."""

import contextlib
import dataclasses
import io
import math
from collections import namedtuple

import numpy as np
import pytest
import torch

import rankgroup as rg
from rankgroup._tools.cli import main

from .internals import LIMITS, with_limits
from .matrix import groups_for

OPS = ["sum", "mean", "min", "max", "prod"]
each_op = pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.alike_on_device] if op in ("min", "prod") else []) for op in OPS]
)

INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]  # newer versions have more
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX, *FLOAT8]

# This many elements of any dtype are too many to be sent with the handshake.
BULK = LIMITS.eager + 3

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


def my_groups():
    """The standard groups that this rank is in. It makes no call on the others."""
    return [ranks for ranks in groups_for(rg.world_size()) if rg.rank() in ranks]


def reducible(op):
    return [torch.bool, *INTEGERS, *FLOATS, *([] if op in ("min", "max") else COMPLEX)]


def noise(seed, shape, dtype):
    """Random bits: NaNs with payloads, denormals, and integers of full width."""
    count = math.prod(shape) * dtype.itemsize
    top = 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (count + 1,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return raw[:count].view(dtype).view(shape)


def sample(seed, shape, dtype=torch.float32):
    """Values whose sums and products on up to 4 ranks do not depend on the order of accumulation."""
    generator = torch.Generator().manual_seed(seed)
    if dtype is torch.bool or dtype in INTEGERS:
        return noise(seed, shape, dtype)
    if dtype.is_complex:
        return torch.view_as_complex(torch.randint(-20, 21, (*shape, 2), generator=generator) + 0.5).to(dtype)
    return (torch.randint(-30, 30, shape, generator=generator) + 0.5).to(dtype)


def reduced(tensors, op):
    """The operation over the stacked inputs."""
    stack = torch.stack(list(tensors))
    dtype = stack.dtype
    if dtype is torch.bool and op != "mean":
        return {"sum": stack.sum, "min": stack.all, "prod": stack.all, "max": stack.any}[op](0)
    if dtype.is_complex and op == "mean":
        return torch.view_as_complex(torch.view_as_real(stack).mean(0))
    if not (dtype.is_floating_point or dtype.is_complex):
        if op == "mean":
            return sum(stack.double()) / len(stack)
        array = stack.numpy()  # torch has no arithmetic on most unsigned types
        options = {"dtype": array.dtype} if op in ("sum", "prod") else {}
        return torch.from_numpy(np.asarray(getattr(array, op)(0, **options))).to(stack.device)
    wide = stack.float() if dtype in HALVES else stack
    return getattr(wide, {"min": "amin", "max": "amax"}.get(op, op))(0).to(dtype)


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def assert_same(actual, expected, where="value"):
    """The same types, structure, key order and bits."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device), where
        same = torch.equal(bits(actual), bits(expected))
        assert same, f"{where}: {actual} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        same = actual.tobytes() == expected.tobytes()
        assert same, f"{where}: {actual} is not {expected}"
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{where}[{index}]")
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), where)
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), where
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def assert_usable(group=None):
    ranks = range(rg.world_size()) if group is None else group
    assert_same(rg.all_reduce(rg.rank() + 1, group=group), sum(rank + 1 for rank in ranks))


@contextlib.contextmanager
def tiny_limits(chunk=4096):
    """So that modest values take many rounds. Every rank must enter at the same point."""
    with with_limits(chunk=chunk, device_chunk=chunk, eager=0, least_by_host=0):
        yield


def rankgroup_trace(*arguments):
    """What the command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["trace", *map(str, arguments)]) == 0
    return output.getvalue()
