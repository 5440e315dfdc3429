"""Which tensors we accept, and how they are described. A tensor is `dense` if its bytes are its elements in order."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from .._signals import reraise_if_from_handler
from . import transforms
from .transforms import forward_level

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Spec: TypeAlias = tuple[str, str, torch.Size]
"""A tensor's device type, dtype name and shape."""

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as an ordinary tensor outside autograd, or a `TypeError` that says what to do."""
    tensor = checked(tensor)
    if not tensor.requires_grad:
        return tensor
    with transforms.suspended():
        return tensor.detach()


def checked(tensor: torch.Tensor) -> torch.Tensor:
    """Like `plain`, but the result may still require grad. For a caller that will touch only its bytes."""
    ordinary = type(tensor) in _ORDINARY and tensor.layout is torch.strided
    if ordinary and not (tensor.is_nested or tensor.is_quantized) and forward_level() < 0:
        try:
            # A view of freed or meta storage has its byte offset as its address. No element is wider than 16 bytes.
            if tensor.data_ptr() > 16 * tensor.storage_offset():
                return tensor
        except RuntimeError as error:  # a transform's wrapper has no address
            reraise_if_from_handler(error)
    with transforms.suspended():
        return _checked_slowly(transforms.unwrapped(tensor))


def _checked_slowly(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:
        if hasattr(tensor, "to_local") and hasattr(tensor, "placements"):
            raise TypeError("a DTensor is already distributed; pass its .to_local() or .full_tensor()")
        if torch.nn.parameter.is_lazy(tensor):
            raise TypeError("a lazy module's tensor has no data yet; run one forward pass first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"a {type(tensor).__name__} wraps its data; pass the ordinary tensor inside it")
        tensor = tensor.detach().as_subclass(torch.Tensor)
    if tensor.is_nested:
        raise TypeError("a nested tensor is not supported; pass list(tensor.unbind())")
    if tensor.layout is not torch.strided:
        raise TypeError(f"a sparse tensor ({tensor.layout}) is not supported; pass its .to_dense()")
    if tensor.is_quantized:
        raise TypeError("a quantised tensor is not supported; pass its .dequantize() or .int_repr()")
    if tensor.is_meta:
        raise TypeError("a meta tensor has no data; materialise it first, as with module.to_empty(device=...)")
    if tensor.numel() and not tensor.untyped_storage().data_ptr():
        raise TypeError("this tensor's storage has been freed; pass one that has data")
    return tensor


def is_tracked(tensor: torch.Tensor) -> bool:
    return transforms.requires_grad(tensor) and torch.is_grad_enabled()


def tracked_or_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as an input of a call's autograd node. It raises where `plain` does."""
    detached = plain(tensor)
    return tensor if is_tracked(tensor) else detached


def is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it `is_dense`, else a copy that is."""
    return tensor if is_dense(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it has its conjugate or negative bit set."""
    return dense(tensor) if tensor.is_conj() or tensor.is_neg() else tensor


def spec(tensor: torch.Tensor) -> Spec:
    return "cpu" if tensor.is_cpu else tensor.device.type, DTYPE_NAMES[tensor.dtype], tensor.shape


def describe(tensor: torch.Tensor) -> str:
    """`float32[2, 3]`, or `cuda float32[2, 3]`."""
    return describe_spec(spec(tensor))


def describe_spec(described: Spec) -> str:
    kind, dtype, shape = described
    return f"{kind} {dtype}{list(shape)}".removeprefix("cpu ")


def describe_counts(specs: Sequence[Spec]) -> str:
    """As if the tensors were flat: `float32[6], int64[1]`, or `4 x float32[6]`."""
    words = [describe_spec((kind, dtype, torch.Size([shape.numel()]))) for kind, dtype, shape in specs]
    return f"{len(words)} x {words[0]}" if len(words) > 1 and len(set(words)) == 1 else ", ".join(words)
