"""Each backend's own calls, on flat float tensors. Those that are not in place allocate their results, as ours do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import rankgroup as rg

Call = Callable[[torch.Tensor], Any]


class Calls(NamedTuple):
    all_reduce_: Call
    broadcast_: Call
    all_gather: Call
    reduce_scatter: Call
    all_to_all: Call
    all_gather_object: Callable[[Any], Any]
    send_recv: Call | None = None  # around the ring of all ranks


def calls(ranks: list[int] | None = None) -> Calls:
    group = rg.Group(ranks)
    return {"torch": _on_torch, "horovod": _on_horovod, "mpi": _on_mpi}[rg.backend()](group.native, group.size)


def _into(scale: float, fill: Callable[[torch.Tensor, torch.Tensor], Any]) -> Call:
    def call(x: torch.Tensor) -> torch.Tensor:
        result = x.new_empty(round(len(x) * scale))
        fill(x, result)
        return result

    return call


def neighbours() -> tuple[int, int]:
    return (rg.rank() + 1) % rg.world_size(), (rg.rank() - 1) % rg.world_size()


def _on_torch(group: dist.ProcessGroup, size: int) -> Calls:
    after, before = neighbours()

    def send_recv(x: torch.Tensor, out: torch.Tensor) -> None:
        sending = dist.isend(x, after)
        dist.recv(out, before)
        sending.wait()

    return Calls(
        lambda x: dist.all_reduce(x, group=group),
        lambda x: dist.broadcast(x, 0, group=group),
        _into(size, lambda x, out: dist.all_gather_single(out, x, group=group)),
        _into(1 / size, lambda x, out: dist.reduce_scatter_single(out, x, group=group)),
        _into(1, lambda x, out: dist.all_to_all_single(out, x, group=group)),
        lambda value: dist.all_gather_object([None] * size, value, group=group),
        _into(1, send_recv),
    )


def _on_horovod(group: Any, size: int) -> Calls:
    import horovod.torch as hvd

    return Calls(
        lambda x: hvd.allreduce_(x, op=hvd.Sum, name="all_reduce", process_set=group),
        lambda x: hvd.broadcast_(x, 0, name="broadcast", process_set=group),
        lambda x: hvd.allgather(x, name="all_gather", process_set=group),
        lambda x: hvd.reducescatter(x, op=hvd.Sum, name="reduce_scatter", process_set=group),
        lambda x: hvd.alltoall(x, name="all_to_all", process_set=group),
        lambda value: hvd.allgather_object(value, name="object"),
    )


def _on_mpi(comm: Any, size: int) -> Calls:
    from mpi4py import MPI

    after, before = neighbours()
    return Calls(
        lambda x: comm.Allreduce(MPI.IN_PLACE, x),
        comm.Bcast,
        _into(size, comm.Allgather),
        _into(1 / size, comm.Reduce_scatter_block),
        _into(1, comm.Alltoall),
        comm.allgather,
        _into(1, lambda x, out: comm.Sendrecv(x, after, recvbuf=out, source=before)),
    )
