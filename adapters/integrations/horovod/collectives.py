"""Horovod's collectives, as bindings over the table in `operations.py`.

A name that ends in `_` works in place. The `_async` ones return a handle for `poll` and `synchronize`. Neither kind is
differentiable.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any

import torch

from . import operations, session
from .compression import Compression
from .negotiation import Tensors
from .operations import Allgather, Allreduce, Alltoall, Broadcast, HorovodOperation, Reducescatter
from .reduction import Average, Reduction
from .session import ProcessSet, global_process_set

_FIRST = itemgetter(0)


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """The average over the ranks, unless `op` says otherwise."""
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _reduce(Allreduce, name, process_set, [tensor], reduction, compression)[0]


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    return grouped_allreduce_([tensor], average, name, op, prescale_factor, postscale_factor, process_set)[0]


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _handle(Allreduce.submit(name, process_set, [tensor], reduction))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _handle(Allreduce.submit(name, process_set, [tensor], reduction, in_place=True))


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _reduce(Allreduce, name, process_set, tensors, reduction, compression)


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return list(Allreduce.submit(name, process_set, tensors, reduction, in_place=True).wait())


def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _handle(Allreduce.submit(name, process_set, tensors, reduction), tuple)


def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _handle(Allreduce.submit(name, process_set, tensors, reduction, in_place=True), tuple)


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """In place of a handle, it returns a function that waits for the result."""
    operation = operations.SparseAllreduce.submit(name, process_set, tensor, Reduction.read(op))
    operation.start()
    return lambda: operation.wait()[0]


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """The ranks' tensors, concatenated along the first dimension, in which they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> int:
    return _handle(Allgather.submit(name, process_set, [tensor]))


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[torch.Tensor, ...]:
    return tuple(Allgather.submit(name, process_set, tensors).wait_with_gradient(tensors))


def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _handle(Allgather.submit(name, process_set, tensors), tuple)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    return list(operations.AllgatherObject.submit(name or "object", global_process_set, obj).wait())


def broadcast(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """`root_rank` is a rank of the job, not a position in the process set."""
    return Broadcast.submit(name, process_set, tensor, root_rank).wait_with_gradient([tensor])[0]


def broadcast_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    Broadcast.submit(name, process_set, tensor, root_rank, in_place=True).wait()
    return tensor


def broadcast_async(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _handle(Broadcast.submit(name, process_set, tensor, root_rank))


def broadcast_async_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _handle(Broadcast.submit(name, process_set, tensor, root_rank, in_place=True))


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    return operations.BroadcastObject.submit(name or "object", process_set, obj, root_rank).wait()


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrite the tensors of a `state_dict()`, `named_parameters()` or `parameters()` with the root's."""
    if isinstance(params, str | torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"hvd.broadcast_parameters takes a state dict or a list, got {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    operations.wait_for_all(
        [Broadcast.submit(name, global_process_set, x, root_rank, in_place=True) for name, x in pairs]
    )


def alltoall(
    tensor: torch.Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Send `splits[i]` rows to member i, or equal shares. With `splits`, it also returns the counts received."""
    output, received_splits = Alltoall.submit(name, process_set, [tensor], splits).wait_with_gradient([tensor])
    return output if splits is None else (output, received_splits)


def alltoall_async(
    tensor: torch.Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Its result is always the rows and the counts received."""
    return _handle(Alltoall.submit(name, process_set, [tensor], splits), tuple)


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """This rank's rows of the reduction. If they do not divide evenly, the first ranks get one more each."""
    return grouped_reducescatter([tensor], name, compression, op, process_set, prescale_factor, postscale_factor)[0]


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _handle(Reducescatter.submit(name, process_set, [tensor], reduction))


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _reduce(Reducescatter, name, process_set, tensors, reduction, compression)


def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _handle(Reducescatter.submit(name, process_set, tensors, reduction), tuple)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    operations.Barrier.submit("barrier", process_set).wait()


def join(device: int = -1) -> int:
    """Contribute zeros to the other ranks' allreduces until all have joined. Returns the rank that joined last.

    The zeros for GPU tensors are made on this rank's current device, whatever `device` is.
    """
    return int(operations.Join.submit(None, global_process_set).wait())


def poll(handle: int) -> bool:
    """Whether `synchronize` would return or raise at once."""
    handles = session.require().handles
    if handle not in handles:
        raise ValueError(f"hvd.poll: there is no handle {handle!r}, or it has been synchronized")
    operation, _ = handles[handle]
    return bool(operation.future.is_done)


def synchronize(handle: int) -> Any:
    """Wait for the operation, and return its result. For a handle that is unknown or used up, return None."""
    handles = session.require().handles
    if handle not in handles:
        return None
    operation, unpack = handles[handle]
    try:
        return unpack(operation.wait())
    finally:
        if operation.future.is_done:  # after an interrupt, the program can wait again
            handles.pop(handle, None)


def _handle(operation: HorovodOperation, unpack: Callable[[Tensors], Any] = _FIRST) -> int:
    """Start the operation. `unpack` will turn its list of results into what `synchronize` returns."""
    running = session.require()
    handle = next(running.handle_numbers)
    operation.start()
    running.handles[handle] = (operation, unpack)
    return handle


def _reduce(
    kind: type[HorovodOperation],
    name: str | None,
    process_set: ProcessSet,
    tensors: Tensors,
    how: Reduction,
    compression: Any,
) -> list[torch.Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    sent = [tensor for tensor, _ in pairs]
    reduced = kind.submit(name, process_set, sent, how).wait_with_gradient(sent)
    return [compression.decompress(tensor, ctx) for tensor, (_, ctx) in zip(reduced, pairs, strict=True)]
