"""Collectives that give the same answer on torch.distributed, Horovod and MPI.

The names below are the public API. So is `integrations`; every other submodule is private.
"""

from ._api.batch_sampler import BatchSampler
from ._api.collectives import (
    all_gather,
    all_reduce,
    all_reduce_,
    all_to_all,
    barrier,
    broadcast,
    broadcast_,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from ._api.group import Group
from ._api.layout import Layout
from ._api.lifecycle import (
    backend,
    device,
    dump_trace,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    world_size,
)
from ._api.mesh import Mesh
from ._api.point_to_point import recv, send, send_recv
from ._api.publishing import publish
from ._api.redistribute import redistribute
from ._api.replicas import check_replicas
from ._communicator.work import Work
from ._errors import (
    AlreadyInitializedError,
    BackendUnavailableError,
    Error,
    ExcludedError,
    GroupBrokenError,
    InvalidGroupError,
    MismatchError,
    NotInitializedError,
    PeerFailedError,
    PeerTimeoutError,
    UndeclaredGroupError,
)
from ._tools.spawn import spawn
from ._values.placements import Partial, Replicate, Shard
from .integrations._elastic.state import elastic
from .integrations._torch_backend.groups import as_process_group

__all__ = [
    "AlreadyInitializedError",
    "BackendUnavailableError",
    "BatchSampler",
    "Error",
    "ExcludedError",
    "Group",
    "GroupBrokenError",
    "InvalidGroupError",
    "Layout",
    "Mesh",
    "MismatchError",
    "NotInitializedError",
    "Partial",
    "PeerFailedError",
    "PeerTimeoutError",
    "Replicate",
    "Shard",
    "UndeclaredGroupError",
    "Work",
    "all_gather",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "as_process_group",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_",
    "check_replicas",
    "device",
    "dump_trace",
    "elastic",
    "gather",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "recv",
    "redistribute",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "send_recv",
    "shutdown",
    "spawn",
    "world_size",
]

publish(globals())
del publish
