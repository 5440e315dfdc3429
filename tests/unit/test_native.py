"""The compiled code in one process: its arithmetic beside Python's, its keys, and what it refuses."""

import os
import re
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankgroup._collectives.arithmetic import reduce_locally, result_dtype, working_dtype
from rankgroup._communicator import repeats
from rankgroup._transport import _native
from rankgroup._transport.shm_steps import Kind, Route, Step, for_program, kernel_for

from ..oracle import HALVES, INTEGERS, OPS, bits, noise, reducible

BITWISE = ["bitwise and", "bitwise or", "bitwise xor"]
REDUCTIONS = [(dtype, op) for op in OPS for dtype in reducible(op)]
REDUCTIONS += [(dtype, op) for op in BITWISE for dtype in (torch.bool, *INTEGERS)]
REDUCTIONS += [(torch.complex32, op) for op in ("sum", "mean", "prod")]


def describe(value):
    return repeats.describe((value,))


def groups(size):
    descriptor = _native.create_memory(size * _native.MEMBER_BYTES)
    members = [_native.Group(descriptor, size, own) for own in range(size)]
    os.close(descriptor)
    return members


def task_for(group, own, step, piece=4096):
    addresses = []

    def locate(part):
        addresses.append(part.data_ptr())
        return len(addresses) - 1, 0, part.nbytes

    return _native.Task(_native.Program(group, (for_program(step, own, piece, locate),)), addresses, step)


def reduce_compiled(rows, kernel, dtype):
    """Every member's result. One thread runs them all, in turns."""
    size, results, tasks = len(rows), [torch.empty(len(rows[0]), dtype=dtype) for _ in rows], []
    for own, group in enumerate(groups(size)):
        routes = [Route(position=member) for member in range(size)]
        routes[own].send, routes[own].receive = rows[own].chunk(3), results[own].chunk(2)
        tasks.append(task_for(group, own, Step(Kind.ALL_REDUCE, routes, kernel=kernel)))
    while not all([task.ready(0) for task in tasks]):  # noqa: C419 (each must have its turn)
        pass
    return results


def settled(tensor, op):
    """Without what the contract leaves open: which NaN, and which zero a minimum or a maximum is."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not real.is_floating_point():
        return real
    real = real.double().masked_fill(real.isnan(), torch.nan)
    return real + 0.0 if op in ("min", "max") else real


@pytest.fixture(params=["baseline", "avx2", "avx512"], scope="module")
def vectors(request):
    widest = _native.vectors()
    try:
        _native.vectors(request.param)
    except ValueError as error:
        pytest.skip(str(error))
    yield
    _native.vectors(widest)


def assert_same_bits(rows, op, *, is_partial=False):
    dtype = rows[0].dtype
    result = working_dtype(dtype) if is_partial else result_dtype(dtype, op)
    reduce_locally(rows, op, expected := torch.empty(len(rows[0]), dtype=result))
    first, *others = reduce_compiled(rows, kernel_for(dtype, op, is_partial=is_partial), result)
    assert torch.equal(bits(settled(first, op)), bits(settled(expected, op))), (dtype, op)
    assert all(torch.equal(bits(first), bits(each)) for each in others)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@settings(max_examples=8)
@given(st.integers(1, 5), st.integers(1, 70) | st.integers(500, 9000), st.integers(0, 1 << 30), st.booleans())
def test_every_reduction_has_pythons_bits(vectors, size, count, seed, are_close):
    """Random bits have every special value, but are mostly too far apart for their sum to be rounded."""
    for dtype, op in REDUCTIONS:
        rows = [noise(seed + member, (count,), dtype) for member in range(size)]
        if are_close and (dtype.is_floating_point or dtype.is_complex):
            wide = torch.complex128 if dtype.is_complex else torch.float64
            rows = [*torch.randn(size, count, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(dtype)]
        assert_same_bits(rows, op)
        if dtype in HALVES and op != "mean":
            assert_same_bits(rows, op, is_partial=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_number(vectors, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    for op, shift in [("sum", 1), ("sum", 1025), ("mean", 3), ("prod", 14_000), ("min", 40_000)]:
        assert_same_bits([every, every.roll(shift), every.roll(2 * shift)], op)


def test_no_product_is_fused_with_a_sum_at_any_vector_width():
    """It would round otherwise than torch. Reading the code covers the widths that this CPU cannot run."""
    code = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", _native.__file__], text=True)
    instructions = set(re.findall(r":\t(\w+)", code))
    assert instructions & {"vmulps", "fmul"}
    assert not [each for each in instructions if re.match(r"v?fn?m(add|sub)|fc?ml[as]", each)]


def test_tensors_need_no_alignment(vectors):
    rows = [torch.frombuffer(bytearray(os.urandom(4003)), dtype=torch.int32, offset=3) for _ in range(3)]
    assert_same_bits(rows, "sum")


@pytest.mark.parametrize(
    ("step", "piece"),
    [
        (Step(Kind.MOVE, [Route()]), 64),
        (Step(Kind.MOVE, [Route(), Route()]), 0),
        (Step(Kind.MOVE, [Route(), Route()]), 1 << 30),
        (Step(Kind.MOVE, [Route(), Route(position=2)]), 64),
        (Step(Kind.EXCHANGE, [Route(), Route([torch.empty(1 << 20)])]), 64),
        (Step(Kind.ALL_REDUCE, [Route(), Route()]), 64),
        (Step(Kind.ALL_REDUCE, [Route([torch.ones(2)], [torch.ones(1)]), Route()], kernel=("float32_sum", 0, 0)), 64),
        (Step(Kind.ALL_REDUCE, [Route([torch.ones(1)]), Route()], kernel=("float64_sum", 0, 0)), 64),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(step, piece):
    with pytest.raises(ValueError, match="step"):
        task_for(groups(2)[0], 0, step, piece)


def test_no_peer_can_shorten_the_memory_and_a_short_file_is_refused():
    descriptor = _native.create_memory(_native.MEMBER_BYTES)
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)
    with pytest.raises(OSError, match="Invalid argument"):
        _native.Group(descriptor, 2, 0)
    os.close(descriptor)


def test_a_task_that_is_dropped_halfway_stops_its_group():
    group, step = groups(2)[0], Step(Kind.MOVE, [Route(), Route([torch.ones(1)])])
    assert task_for(group, 0, step).launch(None)
    with pytest.raises(ConnectionError):
        task_for(group, 0, step).ready(1)


def test_keys_differ_wherever_the_steps_might():
    x, y = torch.ones(4), torch.ones(4)
    values = [x, [x], (x,), {"a": x}, {"b": x}, x.int(), x.view(2, 2), x[:3], torch.ones(4, requires_grad=True)]
    values += [[x, y], [x, x], [x, x.view(4)], [x, x[:2]], [x, x[2:]], [x, y[2:]], [[x], y], [x, None]]
    values += [None, True, 1, 1.0, "1", 0.0, -0.0, (), [], {}, ("a", "b"), ("ab",)]
    assert len({describe(value)[0] for value in values}) == len(values)
    assert describe([x, {"k": 2}])[0] == describe([y, {"k": 2}])[0]
    assert describe([x, 5, y[1:]])[2] == [x.data_ptr(), y.data_ptr() + 4]


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
def test_what_is_not_plain_memory_has_no_key():
    class Subclass(torch.Tensor):
        pass

    x, freed, endless = torch.ones(2, 2), torch.ones(8)[4:], []
    freed.untyped_storage().resize_(0)
    endless.append(endless)
    others = [x.T, x.cfloat().conj(), x.cfloat().conj().imag[0, 0], x[:0], x.to("meta"), freed, x.as_subclass(Subclass)]
    others += [x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x]), endless, 1 << 70, "\ud800", object()]
    assert [index for index, value in enumerate(others) if describe([x, value])] == []
    assert repeats.describe((x, [torch.tensor(1)])) is None
