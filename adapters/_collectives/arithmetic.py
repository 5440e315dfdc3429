"""What a reduction means, for each dtype and for Python's numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

Number: TypeAlias = bool | int | float | complex

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_INTEGERS = {torch.uint8, torch.int8, *_SIGNED, *_SIGNED.values()}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_HALVES = {torch.float16, torch.bfloat16}
_INEXACT = {torch.float32, torch.float64, torch.complex64, torch.complex128, *_WIDER}
_ADDED_AS_THEY_ARE = {torch.float32, torch.float64, torch.int32, torch.int64}

# Half precision is widened this many elements at a time: to stay in the CPU's cache, or to bound the GPU's scratch.
_BLOCK, _DEVICE_BLOCK = 1 << 16, 1 << 23

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bitwise and": torch.bitwise_and,
    "bitwise or": torch.bitwise_or,
    "bitwise xor": torch.bitwise_xor,
}


@functools.cache
def result_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    if dtype is torch.bool:
        return {"sum": torch.int64, "mean": torch.float64}.get(op, dtype)
    if dtype in _INTEGERS:
        return torch.float64 if op == "mean" else dtype
    if op.startswith("bitwise"):
        raise TypeError(f"a {op} takes integers and bools, not {dtype}")
    if dtype not in _INEXACT:
        raise TypeError(f"{dtype} cannot be reduced; convert it first, as with .float()")
    if dtype.is_complex and op in ("min", "max"):
        raise TypeError(f"complex numbers have no {op}; reduce their .abs() or .real")
    return dtype


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return _WIDER.get(dtype, dtype)


def reduce_locally(rows: Sequence[torch.Tensor], op: str, out: torch.Tensor, count: int = 0) -> None:
    """Reduce the rows in order, so that the result's bits depend only on them. `out` may be the first or second row.

    A mean divides by `count`, for rows that are partial sums, or else by the number of rows.
    """
    dtype = out.dtype
    if op == "sum" and out is rows[0] and dtype in _ADDED_AS_THEY_ARE:
        for row in rows[1:]:
            out.add_(row)
        return
    if dtype in _SIGNED:
        # torch has no arithmetic for these. Their signed views wrap alike, and compare alike with the top bit flipped.
        signed = _SIGNED[dtype]
        flip = torch.iinfo(signed).min if op in ("min", "max") else 0
        reduce_locally([row.view(signed) ^ flip for row in rows], op, out.view(signed))
        out.view(signed).bitwise_xor_(flip)
        return
    # torch itself computes in float32 and rounds once. That is enough for one step, and a minimum needs no rounding.
    are_halves = dtype in _HALVES and rows[0].dtype is dtype
    rounds_once = are_halves and (op in ("min", "max") or (len(rows) == 2 and op != "mean"))
    working = dtype if rounds_once else _WIDER.get(dtype, dtype)
    block = _BLOCK if out.is_cpu else _DEVICE_BLOCK
    if working is not dtype and out.ndim == 1 and len(out) > block:
        for start in range(0, len(out), block):
            reduce_locally([row[start : start + block] for row in rows], op, out[start : start + block], count)
        return
    combine = _COMBINE[op]
    if dtype.is_complex:
        combine, rows = _multiply_complex if op == "prod" else _add_complex, [row.resolve_conj() for row in rows]
    total = out if working is dtype else torch.empty_like(out, dtype=working)
    partial = rows[0] if rows[0].dtype is working else total.copy_(rows[0])
    is_promoted = rows[0].dtype is working or rows[0].dtype in _HALVES  # by `combine` itself
    for row in rows[1:]:
        combine(partial, row if is_promoted else row.to(working), out=total)
        partial = total
    if partial is not total:
        total.copy_(partial)
    if op == "mean":
        divide(total, count or len(rows))
    if total is not out:
        out.copy_(total)


def divide(total: torch.Tensor, count: int) -> None:
    real = torch.view_as_real(total) if total.is_complex() else total
    real.div_(count if real.is_cpu else real.new_full((), count))  # for a Python number, CUDA multiplies by 1 / count


def check_number(number: Number, op: str) -> Number:
    """Raises if `op` cannot take it. Returns it as a plain bool, int, float or complex."""
    if type(number) is float:
        return number
    if isinstance(number, complex):
        result_dtype(torch.complex128, op)
        return complex(number)
    if isinstance(number, float):
        return float(number)
    return number if isinstance(number, bool) else _within_int64(int(number))


def reduce_numbers(numbers: Sequence[Any], op: str) -> Number:
    """Reduce in the widest type that any of them has. The result may be reduced again, before `finish_number`."""
    kinds = set(map(type, numbers))
    kind: type = complex if complex in kinds else float if float in kinds else int if int in kinds else bool
    if kind is bool and op not in ("sum", "mean"):
        return any(numbers) if op == "max" else all(numbers)
    values: list[Any] = [*map(int if kind is bool else kind, numbers)]
    if op in ("min", "max"):
        extreme: Number = math.nan if any(map(math.isnan, values)) else (min if op == "min" else max)(values)
        return extreme
    total: Number = functools.reduce(operator.mul if op == "prod" else operator.add, values)
    return total


def finish_number(total: Number, op: str, count: int) -> Number:
    if op == "mean":
        return total / count
    return _within_int64(total) if type(total) is int else total


def _within_int64(number: int) -> int:
    if not -(1 << 63) <= number < 1 << 63:
        raise OverflowError(f"an int of {number.bit_length()} bits is beyond int64; reduce floats instead")
    return number


def _add_complex(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """torch's complex add first multiplies by one, so an infinite real part makes the imaginary part NaN."""
    return torch.add(torch.view_as_real(left), torch.view_as_real(right), out=torch.view_as_real(out))


def _multiply_complex(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """torch's complex multiply rounds the last elements of a buffer differently from the others."""
    real = left.real * right.real - left.imag * right.imag
    return torch.complex(real, left.real * right.imag + left.imag * right.real, out=out)
