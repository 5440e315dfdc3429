"""Horovod 0.28.1's `horovod.torch`, on rankgroup's operations. Horovod need not be installed.

import rankgroup.integrations.horovod as hvd
"""

import sys as _sys
from types import ModuleType as _ModuleType

from ..._api.publishing import publish as _publish
from . import compression as compression
from . import elastic as elastic
from .collectives import allgather as allgather
from .collectives import allgather_async as allgather_async
from .collectives import allgather_object as allgather_object
from .collectives import allreduce as allreduce
from .collectives import allreduce_ as allreduce_
from .collectives import allreduce_async as allreduce_async
from .collectives import allreduce_async_ as allreduce_async_
from .collectives import alltoall as alltoall
from .collectives import alltoall_async as alltoall_async
from .collectives import barrier as barrier
from .collectives import broadcast as broadcast
from .collectives import broadcast_ as broadcast_
from .collectives import broadcast_async as broadcast_async
from .collectives import broadcast_async_ as broadcast_async_
from .collectives import broadcast_object as broadcast_object
from .collectives import broadcast_parameters as broadcast_parameters
from .collectives import grouped_allgather as grouped_allgather
from .collectives import grouped_allgather_async as grouped_allgather_async
from .collectives import grouped_allreduce as grouped_allreduce
from .collectives import grouped_allreduce_ as grouped_allreduce_
from .collectives import grouped_allreduce_async as grouped_allreduce_async
from .collectives import grouped_allreduce_async_ as grouped_allreduce_async_
from .collectives import grouped_reducescatter as grouped_reducescatter
from .collectives import grouped_reducescatter_async as grouped_reducescatter_async
from .collectives import join as join
from .collectives import poll as poll
from .collectives import reducescatter as reducescatter
from .collectives import reducescatter_async as reducescatter_async
from .collectives import sparse_allreduce_async as sparse_allreduce_async
from .collectives import synchronize as synchronize
from .compression import Compression as Compression
from .errors import HorovodInternalError as HorovodInternalError
from .lifecycle import add_process_set as add_process_set
from .lifecycle import ccl_built as ccl_built
from .lifecycle import cross_rank as cross_rank
from .lifecycle import cross_size as cross_size
from .lifecycle import cuda_built as cuda_built
from .lifecycle import ddl_built as ddl_built
from .lifecycle import gloo_built as gloo_built
from .lifecycle import gloo_enabled as gloo_enabled
from .lifecycle import init as init
from .lifecycle import is_homogeneous as is_homogeneous
from .lifecycle import is_initialized as is_initialized
from .lifecycle import local_rank as local_rank
from .lifecycle import local_size as local_size
from .lifecycle import mpi_built as mpi_built
from .lifecycle import mpi_enabled as mpi_enabled
from .lifecycle import mpi_threads_supported as mpi_threads_supported
from .lifecycle import nccl_built as nccl_built
from .lifecycle import rank as rank
from .lifecycle import remove_process_set as remove_process_set
from .lifecycle import rocm_built as rocm_built
from .lifecycle import shutdown as shutdown
from .lifecycle import size as size
from .lifecycle import start_timeline as start_timeline
from .lifecycle import stop_timeline as stop_timeline
from .optimizer import DistributedOptimizer as DistributedOptimizer
from .optimizer import broadcast_optimizer_state as broadcast_optimizer_state
from .reduction import Adasum as Adasum
from .reduction import Average as Average
from .reduction import Max as Max
from .reduction import Min as Min
from .reduction import Product as Product
from .reduction import Sum as Sum
from .session import ProcessSet as ProcessSet
from .session import global_process_set as global_process_set
from .sync_batch_norm import SyncBatchNorm as SyncBatchNorm

# Every name above is public. Of the submodules that importing them has added, only `elastic` is.
__all__ = ["elastic", *(name for name, x in globals().items() if name[0] != "_" and not isinstance(x, _ModuleType))]

# Horovod's other submodules have a namesake in this package.
functions = mpi_ops = _sys.modules[__name__]

_publish(globals())
