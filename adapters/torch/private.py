"""Every use of torch's private API.

`new_group` needs all ranks, or with `use_local_synchronization` members that hold equally many groups.
So we assemble process groups ourselves, which also keeps NCCL from splitting the world's communicator.

A newer torch may lack any of it. Then only the feature that needs it fails, and what merely names things is left out.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed import c10d_logger, distributed_c10d
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

from .._errors import BackendUnavailableError
from .._signals import reraise_if_from_handler

NEWEST_TESTED = "2.16"

_c10d: Any = distributed_c10d
_C: Any = torch._C

BatchNormBase = _BatchNorm
"""What tools test for, to find a batch normalization of any number of dimensions."""

Engine = Any
"""A ProcessGroupGloo or ProcessGroupNCCL, whose methods torch leaves untyped."""

_PROCESS_GROUPS = "A ProcessGroup, as from Group.native or as_process_group,"


@contextlib.contextmanager
def _needed_for(feature: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        reraise_if_from_handler(error)
        raise BackendUnavailableError(
            f"{feature} needs a private API that torch {torch.__version__} lacks ({error}). "
            f"Upgrade rankgroup, or run: pip install 'torch<={NEWEST_TESTED}'"
        ) from None


@_needed_for("Using the program's own torch.distributed world")
def default_store() -> dist.Store:
    store: dist.Store = _c10d._get_default_store()
    return store


def has_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def gloo(
    store: dist.Store,
    ranks: Sequence[int],
    rank: int,
    name: str,
    timeout: timedelta,
    address: str | None,
    beside: Engine = None,
) -> Engine:
    """Connect a Gloo context, which listens at `address` if that is given.

    One made `beside` another shares its listener and its I/O thread, and has one worker.
    """
    options: Any = timeout
    if beside is not None or address is not None:
        with contextlib.suppress(AttributeError):
            chosen = _c10d.ProcessGroupGloo._Options()
            chosen._timeout = timeout
            if beside is not None:
                chosen._devices, chosen._threads = beside.options._devices, 1
            else:
                chosen._devices = [_c10d.ProcessGroupGloo.create_device(hostname=address)]
            options = chosen
    engine: Engine = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), options)
    with contextlib.suppress(AttributeError):  # older versions of torch have no Flight Recorder for Gloo
        engine.options.global_ranks_in_group = list(ranks)
        engine.options.group_name = name
        # The Flight Recorder reads a different name, which can be set only through a ProcessGroup.
        namer = _c10d.ProcessGroup(store, ranks.index(rank), len(ranks))
        namer._register_backend(torch.device("cpu"), _c10d.ProcessGroup.BackendType.GLOO, engine)
        namer._set_group_name(name)
        namer._set_group_desc("rankgroup")
    return engine


@_needed_for("NCCL")
def nccl(store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta) -> Engine:
    """An NCCL communicator, which connects at its first collective."""
    options = _c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = name
    return _c10d.ProcessGroupNCCL(store, ranks.index(rank), len(ranks), options)


def nccl_version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version())  # type: ignore[no-untyped-call]


def all_gather_flat(engine: Engine, whole: torch.Tensor, own: torch.Tensor) -> dist.Work:
    """Unlike `allgather`, which takes a list, this needs no copy."""
    with _needed_for("NCCL"):
        launch = engine._allgather_base
    work: dist.Work = launch(whole, own)
    return work


@_needed_for("Telling whether this rank has selected GPU 0")
def has_used_device(device: torch.device) -> bool:
    """Whether any thread has selected it or run something on it. Only CUDA can tell."""
    return device.type == "cuda" and bool(_C._cuda_hasPrimaryContext(device.index))


@_needed_for("NCCL")
def close_nccl(engine: Engine, *, broken: bool) -> None:
    if broken:
        engine.abort()
    elif hasattr(engine, "shutdown"):
        engine.shutdown()
    else:
        engine._shutdown()  # its name in torch 2.6


@_needed_for(_PROCESS_GROUPS)
def register(
    store: dist.Store, ranks: Sequence[int], rank: int, name: str, timeout: timedelta, cpu: Engine, cuda: Engine
) -> dist.ProcessGroup:
    """Wrap a Gloo context, and an NCCL communicator if there is one, as a group that `dist.*` accepts."""
    name = unused_name(name)
    kinds = _c10d.ProcessGroup.BackendType
    group = _c10d.ProcessGroup(store, ranks.index(rank), len(ranks))
    cpu._set_default_timeout(timeout)
    group._register_backend(torch.device("cpu"), kinds.GLOO, cpu)
    if cuda is not None:
        group._register_backend(torch.device("cuda"), kinds.NCCL, cuda)
    group._set_default_backend(kinds.GLOO if cuda is None else kinds.NCCL)
    group._set_group_name(name)
    group._set_group_desc(name)
    add_to_world(group, store, ranks, name, backend_string())
    with contextlib.suppress(AttributeError):  # in older versions of torch, Gloo records its own calls
        _c10d._maybe_attach_flight_recorder(group, _c10d.BackendConfig(backend_string()), list(ranks))
    registered: dist.ProcessGroup = group
    return registered


@_needed_for(_PROCESS_GROUPS)
def unused_name(name: str) -> str:
    while name in _c10d._world.pg_names.values():  # taken by a group from before `init`
        name += "+"
    return name


@_needed_for(_PROCESS_GROUPS)
def add_to_world(group: dist.ProcessGroup, store: dist.Store, ranks: Sequence[int], name: str, backend: str) -> None:
    """Fill in the tables that `new_group` fills in."""
    world = _c10d._world
    tag = f"ptd:{name}"
    entries = [  # all are looked up first, so that a missing table leaves the others unchanged
        (world.pg_map, group, (backend, store)),
        (world.pg_names, group, name),
        (world.pg_backend_config, group, str(_c10d.BackendConfig(backend))),
        (world.pg_group_ranks, group, {member: position for position, member in enumerate(ranks)}),
        (world.pg_to_tag, group, tag),
        (world.tags_to_pg, tag, [group]),
        (world.tags_to_pg, "", [*world.tags_to_pg.get("", ()), group]),
    ]
    _c10d._register_process_group(name, group)
    for table, key, value in entries:
        table[key] = value


@_needed_for("as_process_group without init_process_group")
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
        name = world.pg_names.pop(group)
        del world.pg_map[group], world.pg_backend_config[group], world.pg_group_ranks[group]
        with _needed_for(_PROCESS_GROUPS):
            _c10d._unregister_process_group(name)


_is_redirecting = ContextVar("is_redirecting", default=True)


@_needed_for("rankgroup run")
def redirect_backends(name: str, may_serve: Callable[[int], bool]) -> None:
    """From now on, new groups get the backend `name`, but report the one that was asked for.

    `may_serve` says whether that is so for the groups of a world of some size.
    """
    create = _c10d._new_process_group_helper
    groups = _c10d._world.pg_map

    def redirected(size: int, rank: int, ranks: Any, backend: str, store: Any, *others: Any, **options: Any) -> Any:
        is_another_job = not ranks and dist.is_initialized()  # as when a trainer connects to an inference server
        if backend == "fake" or is_another_job or not _is_redirecting.get():
            return create(size, rank, ranks, backend, store, *others, **options)
        if size == -1:  # "mpi" leaves these to MPI
            store, rank, size = next(dist.rendezvous("env://"))
        if not may_serve(dist.get_world_size() if ranks else size):
            return create(size, rank, ranks, backend, store, *others, **options)
        group, prefixed = create(size, rank, ranks, name, store, *others, **options)
        if group in groups:
            groups[group] = (backend, prefixed)
        return group, prefixed

    _c10d._new_process_group_helper = redirected
    if not dist.is_nccl_available():  # to log an error of a group called "nccl", torch would ask for NCCL's version
        logger: Any = c10d_logger
        logger._get_msg_dict = lambda name, *_, **__: {"func_name": name}


@_needed_for("rankgroup run")
def redirect_stores(open_store: Callable[[str, int, int, int, timedelta], dist.Store | None]) -> None:
    """Let `open_store` make the stores for env:// and tcp://, from a host, port, rank, size and timeout, or decline."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]  # the attribute of that name is a function
    create = rendezvous._create_c10d_store

    def redirected(host: str, port: int, rank: int, size: int, timeout: timedelta, *others: Any, **options: Any) -> Any:
        opened = open_store(host, port, rank, size, timeout)
        return create(host, port, rank, size, timeout, *others, **options) if opened is None else opened

    rendezvous._create_c10d_store = redirected


@contextlib.contextmanager
def without_redirection() -> Iterator[None]:
    token = _is_redirecting.set(False)
    try:
        yield
    finally:
        _is_redirecting.reset(token)


def is_destroying(caller: FrameType) -> bool:
    """torch 2.6 does not tell a group that it is destroyed, but asks for its backend from this function."""
    return caller.f_code.co_name == "_shutdown_backend"


def is_grad_scaler(caller: FrameType) -> bool:
    """Whether it is the function in which a `GradScaler` unscales an optimizer's gradients and looks for infinities."""
    return caller.f_code.co_name == "_unscale_grads_"


def running_backward() -> int | None:
    """The id of the backward pass that this thread is working on."""
    task: int = _C._current_graph_task_id()
    return None if task == -1 else task


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run in the order of these calls, and may add others."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been written in place."""
    return tensor._version


def keep_from_compiler(function: Any) -> Any:
    """Like `torch.compiler.disable`, but without importing Dynamo, and after torch 2.6 without a wrapper."""
    function._torchdynamo_disable = True  # a graph break instead of inlining
    with contextlib.suppress(AttributeError):  # without this, Dynamo still compiles the functions that it calls
        frames = _C._dynamo.eval_frame
        if not hasattr(frames, "set_code_exec_strategy"):
            return _with_dynamo_off(function, frames)
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def _with_dynamo_off(function: Any, frames: Any) -> Any:
    def call(*arguments: Any, **options: Any) -> Any:
        previous = frames.set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            frames.set_eval_frame(previous)

    frames.skip_code(call.__code__)
    return functools.wraps(function)(call)


def rename_default_group(name: str) -> None:
    """torch calls every default group "0", so the flight records of replicas cannot be told apart."""
    group: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError):
        names, rename = _c10d._world.pg_names, group._set_group_name
        _c10d._register_process_group(name, group)  # "0" stays registered too
        rename(name)
        names[group] = name


@_needed_for("Passing or returning a ProcessGroup")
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


def flatten_registered(value: Any) -> tuple[list[Any], list[Any] | None, Callable[[list[Any]], Any]] | None:
    """For a type that is registered as a pytree: the children, their names if it gives any, and the way back."""
    node: Any = _pytree.SUPPORTED_NODES.get(type(value))
    if node is None:
        return None
    children, context = node.flatten_fn(value)
    children = list(children)
    names = None
    if node.flatten_with_keys_fn is not None:
        entries = [entry for entry, _ in node.flatten_with_keys_fn(value)[0]]
        if all(isinstance(entry, _pytree.MappingKey | _pytree.GetAttrKey) for entry in entries):
            names = [entry.key if isinstance(entry, _pytree.MappingKey) else entry.name for entry in entries]
    elif isinstance(context, list | tuple) and [*map(type, context)] == [str] * len(children):
        names = list(context)  # the usual context of a type that holds a dict
    return children, names, lambda items: node.unflatten_fn(items, context)


# torch.func and forward-mode AD. These are on the path of every call, so none of them is a Python function.
are_transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
without_transforms: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableFuncTorch
is_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
forward_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")  # -1 outside forward mode


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The wrappers of the transforms that are still running, from the outside in, and last the ordinary tensor."""
    layers = []
    while is_wrapper(tensor):
        if not _C._functorch.is_dead_tensor_wrapper(tensor):
            layers.append(tensor)
        tensor = _C._functorch.get_unwrapped(tensor)
    return [*layers, tensor]


def is_batched(tensor: torch.Tensor) -> bool:
    """By torch.func's vmap, or by the older one behind `is_grads_batched`."""
    return bool(_C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))


def is_functionalized(tensor: torch.Tensor) -> bool:
    return bool(_C._functorch.is_functionaltensor(tensor))


def can_move(storage: torch.UntypedStorage) -> bool:
    """Not if NumPy or another process sees its memory too, nor in older versions of torch."""
    return hasattr(storage, "_swap_data_ptr_") and storage.resizable() and not storage.is_shared()


def move(storage: Any) -> torch.UntypedStorage:
    """Give a storage, and so all its tensors, new memory with the same contents. Returns the old memory."""
    other: torch.UntypedStorage = storage.clone()
    storage._swap_data_ptr_(other)
    return other


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object becomes the other's tensor. `torch.utils.swap_tensors` refuses while a transport holds a view."""
    _C._swap_tensor_impl(first, second)
