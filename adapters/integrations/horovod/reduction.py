"""Horovod's reduction ops and scale factors, in terms of ours."""

from typing import Any, NamedTuple

import torch

from ..._arguments import as_integer
from ..._collectives.arithmetic import result_dtype
from .errors import unsupported

Average, Sum, Adasum, Min, Max, Product = range(6)

_NAMES = {Average: "Average", Sum: "Sum", Min: "Min", Max: "Max", Product: "Product"}
_OURS = {Average: "mean", Sum: "sum", Min: "min", Max: "max", Product: "prod"}


class Reduction(NamedTuple):
    op: int
    prescale: float = 1.0
    postscale: float = 1.0

    @classmethod
    def read(cls, op: Any, average: Any = None, prescale: Any = 1.0, postscale: Any = 1.0) -> "Reduction":
        if op is not None and average is not None:
            raise ValueError("pass either op or the older argument average, not both")
        if op is None:
            op = Average if average is None or average else Sum
        number = op if type(op) is int else as_integer(op)
        if number == Adasum:
            raise unsupported("Adasum", "Use op=hvd.Average.")
        if number not in _OURS:
            raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, got {op!r}")
        return cls(number, float(prescale), float(postscale))

    def our_op(self, dtype: torch.dtype) -> str:
        """Horovod's average of integers is an integer, so those are summed, and divided by `finish`."""
        return "sum" if self.op == Average and _is_integer(dtype) else _OURS[self.op]

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Raises `TypeError` for a dtype that cannot be reduced."""
        return result_dtype(dtype, self.our_op(dtype))

    def prepare(self, tensor: torch.Tensor) -> None:
        if self.prescale != 1:
            _scale(tensor, self.prescale)

    def finish(self, tensor: torch.Tensor, members: int) -> None:
        divisor = members if self.op == Average and _is_integer(tensor.dtype) else 1
        if self.postscale != 1:
            _scale(tensor, self.postscale / divisor)
        elif divisor > 1:
            with torch.inference_mode():
                tensor.div_(divisor, rounding_mode="trunc")

    def __str__(self) -> str:
        factors = {"prescale_factor": self.prescale, "postscale_factor": self.postscale}
        return ", ".join([f"op={_NAMES[self.op]}", *(f"{name}={x}" for name, x in factors.items() if x != 1)])


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def _scale(tensor: torch.Tensor, factor: float) -> None:
    with torch.inference_mode():  # the only mode in which every tensor can be written
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.mul_(factor)
        else:
            tensor.copy_(tensor.double() * factor)
