"""Tensors under torch.func's transforms and forward-mode AD.

`grad` and `vjp` wrap a tensor once for each level. A wrapper has no memory, so a call moves the tensor inside it, with
the transforms suspended. Its autograd node then wraps the results.
"""

from typing import Any, ClassVar, NoReturn

import torch
from torch.autograd import forward_ad

from ..torch import private

are_active, is_wrapper, forward_level = private.are_transforms_active, private.is_wrapper, private.forward_level
suspended, become = private.without_transforms, private.swap_contents

_VMAP = (
    "vmap is not supported, nor are jacrev, jacfwd and hessian, which use it; "
    "make the call outside vmap, on the whole batch"
)
_FORWARD_MODE = (
    "forward-mode AD (torch.func.jvp, or a dual tensor) is not supported; "
    "use torch.func.vjp, or pass the primal and the tangent as two tensors"
)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that has the memory. Raises `TypeError` if taking that alone would give a wrong result."""
    if forward_level() >= 0 and (is_wrapper(tensor) or _has_tangent(tensor)):
        raise TypeError(_FORWARD_MODE)
    *_, inside = layers = private.layers_of(tensor)
    if any(map(private.is_batched, layers)):
        raise TypeError(_VMAP)
    if any(map(private.is_functionalized, layers)):
        raise TypeError("torch.func.functionalize is not supported; make the call outside it")
    return inside


def requires_grad(tensor: torch.Tensor) -> bool:
    """At any level."""
    return any(each.requires_grad for each in private.layers_of(tensor)) if is_wrapper(tensor) else tensor.requires_grad


class Function(torch.autograd.Function):
    """The base of our autograd functions, which are run through `call`.

    torch.func needs a separate `setup_context`, which makes `apply` several times slower. So each has a twin without.
    """

    _twin: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = cls.forward(*inputs)
            cls.setup_context(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(cls.backward)}
        cls._twin = type(cls.__name__, (torch.autograd.Function,), methods)

    @classmethod
    def call(cls, *inputs: Any) -> Any:
        return (cls if are_active() else cls._twin).apply(*inputs)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        """torch.func wants a rule even if no input is batched."""
        raise TypeError(_VMAP)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
