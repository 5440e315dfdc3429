"""A list of tensors from rank 0 to rank 1."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

import rankgroup as rg

from .measuring import KIB, MIB, Action, Row, medians, peak_memory, race, show_size

LISTS = [(16, 256 * KIB), (1000, KIB), (1, 64 * MIB), (1, 4)]


def rows() -> Iterator[Row]:
    if rg.world_size() != 2:
        return
    for count, size in LISTS:
        tensors = [torch.ones(size // 4) for _ in range(count)]
        rivals = {"torch": _on_torch, "mpi": _on_mpi, "horovod": _on_horovod}[rg.backend()](tensors)
        yield from race(f"send {count} x {show_size(size)}", _ours(tensors), rivals)
    large = torch.ones(64 * MIB // 4)
    yield Row("memory: send 64 MiB", "the tensor", rg.broadcast(peak_memory(_ours([large])), 0), large.nbytes)


def _ours(tensors: list[torch.Tensor]) -> Action:
    return (lambda: rg.send(tensors, 1)) if rg.rank() == 0 else (lambda: rg.recv(0))


def _places(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A receiver that knows the shapes still has to allocate."""
    return tensors if rg.rank() == 0 else [torch.empty_like(each) for each in tensors]


def _on_torch(tensors: list[torch.Tensor]) -> dict[str, Action]:
    sends = rg.rank() == 0

    def batch() -> None:
        for work in [dist.isend(each, 1) if sends else dist.irecv(each, 0) for each in _places(tensors)]:
            work.wait()

    def objects() -> None:
        dist.send_object_list(tensors, 1) if sends else dist.recv_object_list([None] * len(tensors), 0)

    return {
        "`isend`s, shapes known": batch,
        "`send_object_list`": objects,
        "`broadcast_object_list`": lambda: dist.broadcast_object_list(tensors if sends else [None] * len(tensors), 0),
    }


def _on_mpi(tensors: list[torch.Tensor]) -> dict[str, Action]:
    from mpi4py import MPI
    from mpi4py.util import pkl5

    world, sends = MPI.COMM_WORLD, rg.rank() == 0
    pickling = pkl5.Intracomm(world)

    def batch() -> None:
        places = _places(tensors)
        MPI.Request.Waitall([world.Isend(each, 1) if sends else world.Irecv(each, 0) for each in places])

    def as_arrays() -> object:  # tensors do not pickle out of band
        if sends:
            return pickling.send([each.numpy() for each in tensors], 1)
        return [torch.from_numpy(each) for each in pickling.recv(source=0)]

    return {
        "`isend`s, shapes known": batch,
        "`pkl5`": lambda: pickling.send(tensors, 1) if sends else pickling.recv(source=0),
        "`pkl5`, as NumPy arrays": as_arrays,
    }


def _on_horovod(tensors: list[torch.Tensor]) -> dict[str, Action]:
    """The routes that a message could take beside the Gloo pair that it does."""
    import horovod.torch as hvd

    def broadcasts() -> None:
        hvd.broadcast_(torch.zeros(64), 0, name="header")
        for handle in [hvd.broadcast_async_(each, 0, name=f"part{n}") for n, each in enumerate(_places(tensors))]:
            hvd.synchronize(handle)

    through_mpi = {"`isend`s, shapes known": _on_mpi(tensors)["`isend`s, shapes known"]} if hvd.mpi_enabled() else {}
    return {"broadcasts on a set of two": broadcasts, **through_mpi}


def crowding() -> Iterator[Row]:
    """A small all_reduce once every pair of ranks has talked. The rival cannot take turns: it is the time before."""
    x, size = torch.ones(1), rg.world_size()
    (before,) = medians([lambda: rg.all_reduce_(x, "max")])
    for distance in range(1, size):
        rg.send_recv(None, (rg.rank() + distance) % size, (rg.rank() - distance) % size)
    (after,) = medians([lambda: rg.all_reduce_(x, "max")])
    yield Row("`all_reduce_` once all pairs have talked", "the same before", after, before)
