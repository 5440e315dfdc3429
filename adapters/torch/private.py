"""Every use of torch's private API.

`new_group` needs all ranks, or with `use_local_synchronization` members that hold equally many groups.
So we assemble process groups ourselves, which also keeps NCCL from splitting the world's communicator.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .._errors.classes import BackendUnavailableError

VERSIONS = "torch>=2.13,<2.15"

_c10d: Any = distributed_c10d

Engine = Any
"""A ProcessGroupGloo or ProcessGroupNCCL, whose methods torch leaves untyped."""


_NEEDED = (
    "_get_default_store",
    "_register_pg_in_world",
    "_register_process_group",
    "_unregister_process_group",
    "_update_default_pg",
    "_world.pg_group_ranks",
    "_world.tags_to_pg",
    "ProcessGroup._register_backend",
    "ProcessGroup._set_default_backend",
    "ProcessGroup._set_group_name",
    "ProcessGroupGloo._Options",
)


def require() -> None:
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(_c10d)
        except AttributeError:
            raise BackendUnavailableError(
                f"torch {torch.__version__} lacks torch.distributed's private {name}. "
                f"This rankgroup works with torch 2.13 and 2.14. Run: pip install '{VERSIONS}'"
            ) from None


def connect_to_default_store() -> dist.Store:
    require()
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
    # torch's Flight Recorder reads a different name, which can be set only through a ProcessGroup.
    namer = _c10d.ProcessGroup(store, ranks.index(rank), len(ranks))
    namer._register_backend(torch.device("cpu"), _c10d.ProcessGroup.BackendType.GLOO, engine)
    namer._set_group_name(name)
    namer._set_group_desc("rankgroup")
    return engine


def nccl(store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta) -> Engine:
    """An NCCL communicator, which connects at its first collective."""
    own_client = cast(Any, store).clone()  # NCCL blocks on the store while it connects
    options = _c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = name
    return _c10d.ProcessGroupNCCL(own_client, ranks.index(rank), len(ranks), options)


def register(
    store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta, cpu: Engine
) -> dist.ProcessGroup:
    """Wrap a Gloo context, with NCCL beside it if there is a GPU, as a group that `dist.*` accepts."""
    name = unused_name(name)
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
    add_to_world(group, store, ranks, name, backend_string())
    registered: dist.ProcessGroup = group
    return registered


def unused_name(name: str) -> str:
    while name in _c10d._world.pg_names.values():  # taken by a group from before `init`
        name += "+"
    return name


def add_to_world(group: dist.ProcessGroup, store: dist.Store, ranks: Sequence[int], name: str, backend: str) -> None:
    _c10d._register_pg_in_world(
        group,
        backend_name=backend,
        store=store,
        group_name=name,
        backend_config=str(_c10d.BackendConfig(backend)),
        rank_mapping={member: position for position, member in enumerate(ranks)},
        add_to_default_tag=True,
    )


def set_default_group(group: dist.ProcessGroup | None) -> None:
    _c10d._update_default_pg(group)


def remove_from_world(group: dist.ProcessGroup) -> None:
    """Undo `add_to_world` and `set_default_group`. Destroying a default group would destroy the program's too."""
    if group is dist.group.WORLD:
        set_default_group(None)
    if is_registered(group):
        world = _c10d._world
        for tag in ("", world.pg_to_tag.pop(group)):
            world.tags_to_pg[tag].remove(group)
            if not world.tags_to_pg[tag]:
                del world.tags_to_pg[tag]
        _c10d._unregister_process_group(world.pg_names.pop(group))
        del world.pg_map[group], world.pg_backend_config[group], world.pg_group_ranks[group]


def keep_from_compiler(function: Any) -> None:
    """Like `torch.compiler.disable`, but without importing Dynamo or adding a wrapper to every call."""
    function._torchdynamo_disable = True  # a graph break instead of inlining
    with contextlib.suppress(AttributeError):  # without this, Dynamo only wastes time tracing the function
        frames: Any = torch._C._dynamo.eval_frame
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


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
