"""Lending tensors to MPI or Horovod, which cannot cancel a transfer.

If a call gives up on a stopped peer that later wakes, the backend still writes what that peer sends. By then the
program may have recovered, and put new values into the tensor.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.utils.dlpack import from_dlpack

from . import private

_given_up: list[torch.UntypedStorage] = []  # never freed, since the backend may write to them at any time


@contextlib.contextmanager
def lent(tensors: Sequence[torch.Tensor], *, with_contents: bool) -> Iterator[list[torch.Tensor]]:
    """Tensors for the backend to write to. If the block raises, `tensors` no longer share memory with those.

    That costs nothing where torch can move a storage to other memory. Elsewhere the backend gets a copy.
    """
    movable = [private.can_move(each.untyped_storage()) or not each.nbytes for each in tensors]
    copy = torch.clone if with_contents else torch.empty_like
    # Unlike a view, what DLPack gives stays at its address.
    loans = [from_dlpack(each) if moves else copy(each) for each, moves in zip(tensors, movable, strict=True)]
    try:
        yield loans
    except BaseException:
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors if each.nbytes}
        _given_up.extend(private.move(each) for each in storages.values() if private.can_move(each))
        raise
    for tensor, loan in zip(tensors, loans, strict=True):
        if tensor.nbytes and tensor.data_ptr() != loan.data_ptr():  # a copy, or another call has moved the storage
            tensor.copy_(loan)
