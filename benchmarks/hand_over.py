"""Handing a model from FSDP2 on ranks 0 and 1 to tensor parallelism on ranks 2 and 3, beside the usual workarounds."""

import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import rankgroup as rg
from rankgroup import _cache

from .measuring import MIB, Action, Row, medians, peak_memory, race, show_size

TRAINERS, SERVERS = [0, 1], [2, 3]
SIZE, TENSORS, WIDTH = 256 * MIB, 300, 512


def rows() -> Iterator[Row]:
    if rg.world_size() != 4:
        return
    from torch.distributed.device_mesh import init_device_mesh

    with tempfile.TemporaryDirectory() as own:
        folder = rg.broadcast(own)
        if not dist.is_initialized():  # the rivals run on torch's own Gloo
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rg.rank(), world_size=4)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("role", "shard"))["shard"]
        yield from _race(_state(mesh, SIZE, TENSORS), mesh, f"{folder}/checkpoint")
        for size, count in ((SIZE, TENSORS), (10 * SIZE, TENSORS), (10 * SIZE, 10 * TENSORS)):
            _cache.clear_all()
            extra = rg.all_reduce(peak_memory(_handing_over(_state(mesh, size, count))), "max")
            yield Row(f"memory: a first hand-over of {count} tensors, {show_size(size)}", "64 MiB", extra, 64 * MIB)


def _race(state: dict[str, torch.Tensor], mesh, folder: str) -> list[Row]:
    ours, work = _handing_over(state), f"hand over {TENSORS} tensors, {show_size(SIZE)}"
    rivals = {
        "`full_tensor()` and a broadcast of each": _gathering(state),
        "a distributed checkpoint, saved and loaded": _checkpointing(state, mesh, folder),
    }
    # These two cannot take turns, since one empties the other's caches.
    (first,), (again,) = medians([lambda: (_cache.clear_all(), ours())]), medians([ours])
    return [*race(work, ours, rivals), Row(work, "the same with no plan cached", again, first)]


def _state(mesh, size: int, count: int) -> dict[str, torch.Tensor]:
    """Pairs of matrices. Tensor parallelism cuts the first of each by rows and the second by columns."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    hidden = -(-size // (count * WIDTH * 4 * 2)) * 2
    shapes = [(WIDTH, hidden), (hidden, WIDTH)] * (count // 2)
    model = nn.Sequential(*(nn.Linear(*shape, bias=False, device="meta") for shape in shapes))
    if rg.rank() in TRAINERS:
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {str(n): (ColwiseParallel, RowwiseParallel)[n % 2]() for n in range(count)})
    state = model.to_empty(device="cpu").state_dict()
    for each in state.values():
        each.to_local().fill_(rg.rank())  # so that the pages are resident before memory is measured
    return state


def _handing_over(state: dict[str, torch.Tensor]) -> Action:
    value, out = (state, None) if rg.rank() in TRAINERS else (None, state)
    return lambda: rg.redistribute(value, TRAINERS, SERVERS, out=out)


def _gathering(state: dict[str, torch.Tensor]) -> Action:
    listeners = dist.new_group([TRAINERS[0], *SERVERS])

    def action() -> None:
        for each in state.values():
            whole = each.full_tensor() if rg.rank() in TRAINERS else torch.empty(each.shape)
            if rg.rank() != TRAINERS[1]:
                dist.broadcast(whole, TRAINERS[0], group=listeners)
            if rg.rank() in SERVERS:
                each.to_local().copy_(whole.chunk(2, each.placements[0].dim)[SERVERS.index(rg.rank())])

    return action


def _checkpointing(state: dict[str, torch.Tensor], mesh, folder: str) -> Action:
    import torch.distributed.checkpoint as dcp

    def action() -> None:
        if rg.rank() in TRAINERS:
            writer = dcp.FileSystemWriter(folder, sync_files=False)  # a hand-over need not wait for the disk
            dcp.save(state, storage_writer=writer, process_group=mesh.get_group())
        rg.barrier()
        if rg.rank() in SERVERS:
            dcp.load(state, checkpoint_id=folder, process_group=mesh.get_group())
        rg.barrier()

    return action
