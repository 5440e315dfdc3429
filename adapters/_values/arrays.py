"""NumPy's arrays and scalars, and Python's bytes, as tensors."""

import ast
import re
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from .._collectives import transforms
from .._signals import reraise_if_from_handler
from .._transport import buffers
from .._transport.interface import EMPTY

Array: TypeAlias = npt.NDArray[Any]

SHORT = 4096
"""Up to this length, copying bytes is cheaper than sharing their memory with a tensor."""

NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLefdFD")

_DTYPE_TEXT = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?|\[.*\]")


def is_numpy(leaf: object) -> bool:
    """Whether it can be sent as raw bytes. Subclasses such as masked arrays hold more than their elements."""
    if isinstance(leaf, np.generic):
        return leaf.dtype.itemsize > 0 and not isinstance(leaf, np.str_ | np.bytes_) and _has_text(leaf.dtype)
    return isinstance(leaf, np.ndarray) and type(leaf) in (np.ndarray, np.memmap) and _has_text(leaf.dtype)


def as_bytes(leaf: Array | np.generic) -> torch.Tensor:
    """The bytes: a view of an array that is contiguous and writable, else a copy."""
    array = np.require(np.asarray(leaf), requirements=["C", "W"])
    with transforms.suspended():
        return torch.from_numpy(array.reshape(-1).view(np.uint8)) if array.nbytes else EMPTY


def from_bytes(data: bytes) -> torch.Tensor:
    """A uint8 tensor, which shares the memory of all but `SHORT` bytes. Write to it only to fill bytes that are new."""
    if len(data) <= SHORT:
        return buffers.from_bytes(bytearray(data))
    # torch warns of read-only memory, so describe it as writable.
    interface = np.frombuffer(data, np.uint8).__array_interface__
    owner = SimpleNamespace(data=data, __array_interface__=interface | {"data": (interface["data"][0], False)})
    return as_bytes(np.asarray(owner))


def to_tensor(leaf: Array | np.generic) -> torch.Tensor:
    if leaf.dtype.kind not in "biufc" or leaf.dtype.char in "gG":
        raise TypeError(f"NumPy's {leaf.dtype} cannot be reduced; convert it with .astype()")
    dtype = getattr(torch, leaf.dtype.name)
    with transforms.suspended():
        if leaf.size == 0:
            return torch.empty(leaf.shape, dtype=dtype, device=EMPTY.device)
        return as_bytes(leaf.astype(leaf.dtype.newbyteorder("="), copy=False)).view(dtype).view(leaf.shape)


def like(leaf: Array | np.generic, tensor: torch.Tensor) -> Any:
    """`tensor` as what `leaf` is: an array or a scalar, with its byte order."""
    array: Any = tensor.numpy()
    if isinstance(leaf, np.generic):
        return array[()]
    return array if leaf.dtype.isnative else array.astype(array.dtype.newbyteorder())


def dtype_to_text(dtype: np.dtype[Any]) -> str:
    return dtype.str if dtype.names is None else repr(np.lib.format.dtype_to_descr(dtype))


def dtype_from_text(text: str) -> np.dtype[Any]:
    if not _DTYPE_TEXT.fullmatch(text):
        raise ValueError("it names no dtype")
    description: Any = ast.literal_eval(text) if text.startswith("[") else text
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of pointers cannot arrive as bytes")
    return dtype


def _has_text(dtype: np.dtype[Any]) -> bool:
    """Whether the dtype can be written in a header. Object dtypes cannot, nor can those that other packages add."""
    try:
        return (dtype.kind in "biufc" and dtype.isbuiltin == 1) or dtype_from_text(dtype_to_text(dtype)) == dtype
    except (TypeError, ValueError) as error:
        reraise_if_from_handler(error)
        return False
