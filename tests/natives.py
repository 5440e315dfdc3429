"""Each library's own calls behind one name, so that conformance tests need no branches."""

import torch
import torch.distributed as dist

import rankgroup as rg


def native_sum(native, number):
    if rg.backend() == "mpi":
        return native.allreduce(number)
    tensor = torch.tensor([number])
    if rg.backend() == "torch":
        dist.all_reduce(tensor, group=native)
        return tensor.item()
    import horovod.torch as hvd

    return hvd.allreduce(tensor, name="native_sum", op=hvd.Sum, process_set=native).item()


def members_of(native):
    if rg.backend() == "mpi":
        return native.allgather(rg.rank())
    return dist.get_process_group_ranks(native) if rg.backend() == "torch" else native.ranks
