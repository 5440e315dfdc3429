"""Collectives as the compiled code takes them: steps with a route for each member. See `native/collectives.h`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import torch

from .buffers import Parts

if TYPE_CHECKING:
    from . import _native as native


class Kind(IntEnum):
    EXCHANGE = 0
    MOVE = 1
    ALL_REDUCE = 2
    REDUCE_SCATTER = 3


class Kernel(NamedTuple):
    name: str = ""
    is_mean: bool = False
    is_partial: bool = False  # the result has the dtype in which it was accumulated


NO_KERNEL = Kernel()


class Route(msgspec.Struct):
    """What a step has for one member. A move copies this rank's own `send` to its own `receive`."""

    send: Parts = ()  # contiguous tensors on the CPU
    receive: Parts = ()
    header: bytes | bytearray = b""
    expected: bytes = b""
    position: int = 0


class Step(msgspec.Struct):
    kind: Kind
    routes: Sequence[Route]  # in ascending order of rank
    is_shared: bool = False  # all peers get the same
    kernel: Kernel = NO_KERNEL


@functools.cache
def kernel_for(dtype: torch.dtype, op: str, *, is_partial: bool = False) -> Kernel:
    """For what `result_dtype` accepts."""
    is_mean = op == "mean"
    if op.startswith("bitwise"):
        return Kernel(op.replace(" ", "_"))
    if dtype is torch.bool:
        return Kernel("bool_sum" if op == "sum" else f"uint8_{op.replace('prod', 'min')}", is_mean)
    if dtype.is_complex and op != "prod":
        dtype = dtype.to_real()
    name = str(dtype).removeprefix("torch.")
    if dtype.is_floating_point or dtype.is_complex:
        return Kernel(f"{name}_{'sum' if is_mean else op}", is_mean, is_partial)
    return Kernel(f"uint{8 * dtype.itemsize}_{op}" if op in ("sum", "prod") else f"{name}_{op}", is_mean)


def for_program(step: Step, own: int, piece: int, locate: Callable[[torch.Tensor], native.Span]) -> native.Step:
    routes: list[native.Route] = []
    first_peer = int(own == 0)
    for member, route in enumerate(step.routes):
        is_read = not step.is_shared or member in (own, first_peer)
        send = [locate(part) for part in route.send if part.nbytes] if is_read else []
        receive = [locate(part) for part in route.receive if part.nbytes]
        routes.append((send, receive, route.header, route.expected, route.position))
    return step.kind, tuple(routes), step.is_shared, piece, *step.kernel
