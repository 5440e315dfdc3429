"""Every use of torch's private API.

`new_group` needs all ranks, or with `use_local_synchronization` members that hold equally many groups.
So we assemble process groups ourselves, which also keeps NCCL from splitting the world's communicator.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_c10d: Any = distributed_c10d

Engine = Any
"""A ProcessGroupGloo or ProcessGroupNCCL, whose methods torch leaves untyped."""


def connect_to_default_store() -> dist.Store:
    store: dist.Store = _c10d._get_default_store().clone()
    return store


def has_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def gloo(
    store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta, beside: Engine = None
) -> Engine:
    """Connect a Gloo context. One made `beside` another shares its I/O thread, and has one worker."""
    if beside is None:
        engine: Engine = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), timeout)
    else:
        options = _c10d.ProcessGroupGloo._Options()
        options._devices, options._threads, options._timeout = beside.options._devices, 1, timeout
        engine = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), options)
    engine.options.global_ranks_in_group = list(ranks)
    engine.options.group_name = name
    # Flight Recorder reads another name, which only a ProcessGroup can hand down.
    namer = _c10d.ProcessGroup(store, ranks.index(rank), len(ranks))
    namer._register_backend(torch.device("cpu"), _c10d.ProcessGroup.BackendType.GLOO, engine)
    namer._set_group_name(name)
    namer._set_group_desc("rankgroup")
    return engine


def nccl(store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta) -> Engine:
    """An NCCL communicator, which connects at its first collective."""
    own_client = cast(Any, store).clone()  # it will block on it
    options = _c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = name
    return _c10d.ProcessGroupNCCL(own_client, ranks.index(rank), len(ranks), options)


def register(
    store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta, cpu: Engine
) -> dist.ProcessGroup:
    """Wrap a Gloo context, with NCCL beside it if there is a GPU, as a group that `dist.*` accepts."""
    while name in _c10d._world.pg_names.values():  # taken by a group from before `init`
        name += "+"
    kinds = _c10d.ProcessGroup.BackendType
    group = _c10d.ProcessGroup(store, ranks.index(rank), len(ranks))
    cpu._set_default_timeout(timeout)
    group._register_backend(torch.device("cpu"), kinds.GLOO, cpu)
    if has_nccl():
        cuda = nccl(dist.PrefixStore("cuda", store), ranks, rank, name, timeout)
        group._register_backend(torch.device("cuda"), kinds.NCCL, cuda)
    group._set_default_backend(kinds.NCCL if has_nccl() else kinds.GLOO)
    group._set_group_name(name)
    group._set_group_desc(name)
    backend = _c10d.Backend(backend_string())
    _c10d._register_pg_in_world(
        group,
        backend_name=backend,
        store=store,
        group_name=name,
        backend_config=str(_c10d.BackendConfig(backend)),
        rank_mapping={member: position for position, member in enumerate(ranks)},
        add_to_default_tag=True,
    )
    registered: dist.ProcessGroup = group
    return registered


def rename_default_group(name: str) -> None:
    """torch calls every default group "0", so the flight records of replicas cannot be told apart."""
    group = _c10d._get_default_group()
    group._set_group_name(name)
    _c10d._world.pg_names[group] = name
    _c10d._register_process_group(name, group)  # "0" stays registered too


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in _c10d._world.pg_map


def unregister(group: dist.ProcessGroup) -> None:
    """Destroy a group from `register`, unless the program has."""
    if is_registered(group):
        tag = _c10d._world.pg_to_tag[group]
        dist.destroy_process_group(group)
        _c10d._world.tags_to_pg.pop(tag, None)  # torch leaves an empty list


def backend_string() -> str:
    return "cpu:gloo,cuda:nccl" if has_nccl() else "gloo"
