"""Every use of torch's private API.

`new_group` needs all ranks, or with `use_local_synchronization` members that hold equally many groups.
So we assemble process groups ourselves, which also keeps NCCL from splitting the world's communicator.

A newer torch may lack any of it. Then only the feature that needs it fails, and what merely names things is left out.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed import c10d_logger, distributed_c10d
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

from .._call_site import caller_of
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
def all_groups() -> list[dist.ProcessGroup]:
    return [*_c10d._world.pg_map.copy()]


@_needed_for(_PROCESS_GROUPS)
def engines_of(group: dist.ProcessGroup) -> dict[str, Engine]:
    """By the type of device."""
    return {device.type: group._get_backend(device) for device in group._device_types}


@_needed_for("NCCL")
def abort_together(engines: Sequence[Engine]) -> None:
    """One at a time, each abort could wait for a kernel that is stuck on another communicator."""
    batch = next((each for each in engines if hasattr(each, "_group_start")), None)
    if batch:
        batch._group_start()
    try:
        for engine in engines:
            engine.abort()
    finally:
        if batch:
            batch._group_end()


def forget_meshes() -> None:
    """DTensor caches by meshes, which are equal if their ranks are. It would go on to use those of an earlier world."""
    if "torch.distributed.tensor" in sys.modules:
        tensor: Any = sys.modules["torch.distributed.tensor"]
        propagator = tensor.DTensor._op_dispatcher.sharding_propagator
        owners = [propagator, type(propagator), tensor._redistribute, tensor._collective_utils.MeshTopoInfo]
        for cached in (getattr(owner, name) for owner in owners for name in vars(owner)):
            getattr(cached, "cache_clear", int)()
        getattr(_C, "_clear_DTensor_sharding_propagator_cache", int)()
        getattr(tensor._redistribute, "clear_redistribute_planner_cache", int)()


@_needed_for(_PROCESS_GROUPS)
def register(
    store: dist.Store, ranks: Sequence[int], rank: int, name: str, cpu: Engine, cuda: Engine, backend: str | None = None
) -> dist.ProcessGroup:
    """Wrap a Gloo context, and an NCCL communicator if there is one, as a group that `dist.*` accepts.

    Without a Gloo context, it gets a backend that does nothing. `backend` is the name that torch's own checks go by.
    """
    name, own, size = unused_name(name), ranks.index(rank), len(ranks)
    kinds, fake = _c10d.ProcessGroup.BackendType, _C._distributed_c10d.FakeProcessGroup
    kind = kinds.CUSTOM if cpu is None else kinds.GLOO
    group = _c10d.ProcessGroup(store, own, size)
    group._register_backend(torch.device("cpu"), kind, cpu or getattr(fake, "_create_internal", fake)(own, size))
    if cuda is not None:
        group._register_backend(torch.device("cuda"), kinds.NCCL, cuda)
    group._set_default_backend(kind if cuda is None else kinds.NCCL)
    group._set_group_name(name)
    group._set_group_desc(name)
    add_to_world(group, store, ranks, name, backend or backend_string())
    if cpu is not None:
        with contextlib.suppress(AttributeError):  # in older versions of torch, Gloo records its own calls
            _c10d._maybe_attach_flight_recorder(group, _c10d.BackendConfig(backend_string()), list(ranks))
    registered: dist.ProcessGroup = group
    return registered


def engine_of(group: dist.ProcessGroup, device: str) -> Engine:
    return group._get_backend(torch.device(device))


def set_timeout(engine: Engine, timeout: timedelta) -> None:
    engine._set_default_timeout(timeout)


@_needed_for(_PROCESS_GROUPS)
def shares_the_cpus_backend(group: dist.ProcessGroup, device: str) -> bool:
    """As on Gloo, where one member may pass a GPU tensor and another a CPU tensor."""
    has_cpu = torch.device("cpu") in group._device_types
    return has_cpu and engine_of(group, device) is engine_of(group, "cpu")


@_needed_for(_PROCESS_GROUPS)
def timeouts_of(group: dist.ProcessGroup) -> dict[str, Callable[[], timedelta]]:
    """For each type of device that the group has a real backend for: its timeout, which the program may change."""
    engines = engines_of(group)
    options = {kind: getattr(getattr(each, "wrapped_pg", each), "options", None) for kind, each in engines.items()}
    is_fake = isinstance(engines.get("cpu"), _C._distributed_c10d.FakeProcessGroup)
    return {
        kind: functools.partial(getattr, each, "_timeout", dist.constants.default_pg_timeout)
        for kind, each in options.items()
        if not (is_fake and kind == "cpu")
    }


def list_ranks(group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
    """A default group's backends list none. Splitting its Gloo then crashes, unless that was the process's first."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError):
            options = group._get_backend(device).options
            options.global_ranks_in_group = options.global_ranks_in_group or list(ranks)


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
        with _needed_for(_PROCESS_GROUPS):
            _c10d._unregister_process_group(_remove_from_tables(group))


def _remove_from_tables(group: dist.ProcessGroup) -> str:
    world = _c10d._world
    for tag in ("", world.pg_to_tag.pop(group)):
        world.tags_to_pg[tag].remove(group)
        if not world.tags_to_pg[tag]:
            del world.tags_to_pg[tag]
    world.pg_group_ranks.pop(group, None)
    del world.pg_map[group], world.pg_backend_config[group]
    return str(world.pg_names.pop(group))


class GroupRequest(NamedTuple):
    """A group that the program has asked torch for."""

    size: int
    rank: int
    ranks: Sequence[int]  # empty for the default group
    backend: str
    store: dist.Store
    name: str
    options: dict[str, Any]  # such as `timeout` and `device_id`


CreateGroup = Callable[[GroupRequest], tuple[Any, dist.Store]]
"""Returns the group and its store. A non-member gets `NON_GROUP_MEMBER`."""

_is_redirecting = ContextVar("is_redirecting", default=True)
_may_serve: list[Callable[[int], bool]] = []  # under `rankgroup run`


def register_backend(name: str, create: Callable[[GroupRequest, CreateGroup], tuple[Any, dist.Store]]) -> None:
    """Let `create` make the groups of that backend, with the help of torch's own function, which it is given."""
    helper = getattr(_c10d, "_new_process_group_helper", None)

    def create_stock(request: GroupRequest) -> Any:
        with _needed_for("The rankgroup backend"):
            return (helper or _c10d._new_process_group_helper)(*request[:-1], **request.options)

    def redirected(size: int, rank: int, ranks: Any, backend: str, store: Any, *others: Any, **options: Any) -> Any:
        if size == -1 and _may_serve and not dist.is_initialized():  # "mpi" leaves these to MPI
            store, rank, size = next(dist.rendezvous("env://"))
        named = dict(zip(("group_name", "backend_options", "timeout", "pg_tag"), others, strict=False)) | options
        request = GroupRequest(size, rank, ranks, backend, store, named.pop("group_name"), named)
        if backend != name and not _is_redirected(request):
            return create_stock(request)
        group, prefixed = create(request, create_stock)
        if isinstance(group, dist.ProcessGroup):
            _c10d._world.pg_map[group] = (backend, prefixed)  # so that it reports the backend that was asked for
        return group, prefixed

    def create_as_plugin(asked: Any, backend_options: Any) -> Any:
        """For the call in which torch has loaded our entry point. It goes on to connect the group, and register it."""
        options, ranks = {"backend_options": backend_options, "timeout": asked.timeout}, asked.global_ranks_in_group
        request = GroupRequest(asked.group_size, asked.group_rank, ranks, name, asked.store, asked.group_id, options)
        group, _ = create(request, create_stock)
        _C._distributed_c10d._unregister_process_group(_remove_from_tables(group))
        if device := asked.process_group.bound_device_id:
            group.bound_device_id = group._get_backend(device).bound_device_id = device
        return group

    dist.Backend.register_backend(name, create_as_plugin, extended_api=True, devices=["cpu", "cuda"])
    if helper:
        _c10d._new_process_group_helper = functools.wraps(helper)(redirected)
        if not hasattr(dist.Backend, "_ensure_backend_registered"):
            del _c10d.Backend._plugins[name.upper()]  # with any plugin, these versions leave "cpu:gloo" unnamed


def redirect_backends(may_serve: Callable[[int], bool]) -> None:
    """From now on, our backend makes all groups of a world whose size `may_serve` accepts."""
    _may_serve[:] = [may_serve]
    if not dist.is_nccl_available():  # to log an error of a group called "nccl", torch would ask for NCCL's version
        logger: Any = c10d_logger
        logger._get_msg_dict = lambda name, *_, **__: {"func_name": name}


def _is_redirected(request: GroupRequest) -> bool:
    is_another_job = not request.ranks and dist.is_initialized()  # as when a trainer connects to an inference server
    if not (_may_serve and _is_redirecting.get()) or request.backend == "fake" or is_another_job:
        return False
    return _may_serve[0](dist.get_world_size() if request.ranks else request.size)


@_needed_for("rankgroup run")
def redirect_stores(open_store: Callable[[str, int, int, int, timedelta], dist.Store | None]) -> None:
    """Let `open_store` make the stores for env:// and tcp://, from a host, port, rank, size and timeout, or decline."""
    rendezvous = _rendezvous_module()
    create = inspect.unwrap(rendezvous._create_c10d_store)

    @functools.wraps(create)
    def redirected(host: str, port: int, rank: int, size: int, timeout: timedelta, *others: Any, **options: Any) -> Any:
        opened = open_store(host, port, rank, size, timeout)
        return create(host, port, rank, size, timeout, *others, **options) if opened is None else opened

    rendezvous._create_c10d_store = redirected


@_needed_for("rankgroup run")
def before_env_rendezvous(prepare: Callable[[str], None]) -> None:
    """It gets the URL before torch reads the variables for env://."""
    handlers = _rendezvous_module()._rendezvous_handlers
    handle = handlers["env"]

    def prepared(url: str, **options: Any) -> Any:
        prepare(url)
        return handle(url, **options)

    handlers["env"] = prepared


def _rendezvous_module() -> Any:
    return sys.modules["torch.distributed.rendezvous"]  # the attribute of that name is a function


@contextlib.contextmanager
def without_redirection() -> Iterator[None]:
    token = _is_redirecting.set(False)
    try:
        yield
    finally:
        _is_redirecting.reset(token)


@_needed_for("The rankgroup backend")
def watch_destruction(on_destroyed: Callable[[str | None], None]) -> None:
    """It is called last in `destroy_process_group`, with the group's name, or with None if all groups have gone."""
    one, every = _c10d._unregister_process_group, _c10d._unregister_all_process_groups

    def unregister(name: str | None = None) -> None:
        every() if name is None else one(name)
        on_destroyed(name)

    _c10d._unregister_process_group = _c10d._unregister_all_process_groups = unregister


class _Method:
    """It leaves subclasses alone: pybind would take a Python function for their override, and call it endlessly."""

    def __init__(self, owner: type, original: Any, replacement: Callable[..., Any]) -> None:
        self._owner, self._original, self._replacement = owner, original, keep_from_compiler(replacement)

    def __get__(self, instance: object, owner: type) -> Any:
        return (self._replacement if type(instance) is self._owner else self._original).__get__(instance, owner)


def wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original method, and then its arguments. A method that this torch lacks is passed over."""
    if original := vars(owner).get(name):

        def method(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, _Method(owner, original, method))


def wrap_collect_all(on_collected: Callable[[Sequence[Any], Any], None]) -> None:
    """It is called with the futures that `torch.futures.collect_all` has been given, and with its result."""
    collect = _C._collect_all

    def collect_all(futures: Sequence[Any]) -> Any:
        on_collected(futures, collected := collect(futures))
        return collected

    _C._collect_all = collect_all


def tensor_list_future(tensors: list[torch.Tensor]) -> "torch.futures.Future[Any]":
    """A completed future that C++ sees as a list of tensors. One that Python completes holds a Python object."""
    future: torch.futures.Future[Any] = _C.fork(lambda: tensors)
    return future


def is_kept_by_cpp() -> bool:
    """Whether torch keeps the Work of every call, for a compiled graph to wait for."""
    return bool(_C._distributed_c10d._allow_inflight_collective_as_graph_input())


COALESCING_METHODS = ("_start_coalescing", "_end_coalescing")
TorchFuture: Any = _C.Future
"""The class of the futures that `then` returns, and the base of `torch.futures.Future`."""


class _Caller(threading.local):
    """What a kernel cannot see of the call that it serves."""

    given: Sequence[Any] | None = None  # the arguments of the `ProcessGroup` method, if Python has called that
    functional_op: str | None = None  # what a functional collective has been given, in older versions of torch
    returned: object = None  # kept until that method has returned it
    on_wait: Callable[[], None] | None = None  # to be called when the program waits for what that method returns


caller = _Caller()

_CALL_PREFIXES = ("all", "_allgather", "barrier", "broadcast", "gather", "recv", "reduce", "_reduce", "scatter", "send")
_BELOW_KERNELS = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library
_on_wait: WeakKeyDictionary[dist.Work, Callable[[], None]] = WeakKeyDictionary()

Kernel = Callable[..., Any]
"""It takes a dispatch key set, and then the operator's arguments, without those at the end that have their defaults."""

unbox_group: Callable[[Any], dist.ProcessGroup] = _c10d.ProcessGroup.unbox


@_needed_for("The rankgroup backend")
def intercept_calls(kernel_for: Callable[[Any, Kernel], Kernel]) -> None:
    """Put a kernel in front of the backends, for every operator that takes a `ProcessGroup`. It cannot be undone.

    `kernel_for` gets the operator's schema, and a kernel that passes a call on to the group's own backend.
    """
    _add_kernels("c10d", "process_group", kernel_for)
    for name in filter(lambda name: name.startswith(_CALL_PREFIXES), [*vars(dist.ProcessGroup)]):
        _note_arguments(name)
    wrap_method(dist.Work, "wait", _note_wait)
    wrap_method(dist.Work, "get_future", _note_future)
    if not torch.classes.c10d.ReduceOp()._has_method("op"):
        _add_kernels("_c10d_functional", "reduce_op", _note_functional_op)


def _add_kernels(namespace: str, argument: str, kernel_for: Callable[[Any, Kernel], Kernel]) -> None:
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))  # type: ignore[no-untyped-call]
    for prefix, _, name in (each.partition("::") for each in _C._dispatch_get_all_op_names()):
        if prefix == namespace and "." not in name:
            operator = getattr(getattr(torch.ops, namespace), name).default
            if any(each.name == argument for each in operator._schema.arguments):
                kernel = keep_from_compiler(kernel_for(operator._schema, _passing_on(operator)))
                library.impl(name, kernel, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]


def _passing_on(operator: Any) -> Kernel:
    redispatch = operator._handle.redispatch_boxed
    return lambda keys, *arguments: redispatch(keys & _BELOW_KERNELS, *arguments)


def _note_arguments(name: str) -> None:
    original = vars(dist.ProcessGroup)[name]

    def method(*arguments: Any, **options: Any) -> Any:
        interrupted = caller.given, caller.returned, caller.on_wait  # a signal handler may make a call within another
        try:
            caller.given, caller.on_wait = (*arguments, *options.values()) if options else arguments, None
            work = original(*arguments, **options)
            if on_wait := caller.on_wait:
                _call_on_wait(work, on_wait)
            return work
        finally:
            caller.given, caller.returned, caller.on_wait = interrupted

    setattr(dist.ProcessGroup, name, _Method(dist.ProcessGroup, original, method))


def _call_on_wait(work: object, on_wait: Callable[[], None]) -> None:
    if type(work) is dist.Work:
        _on_wait[work] = on_wait
    else:  # as for a message in one of NCCL's batches, which has no `Work` of its own
        on_wait()


def _note_wait(wait: Callable[..., Any], work: dist.Work, *arguments: Any, **options: Any) -> Any:
    if on_wait := _on_wait.pop(work, None):
        on_wait()
    return wait(work, *arguments, **options)


def _note_future(get_future: Callable[..., Any], work: dist.Work) -> Any:
    if on_wait := _on_wait.pop(work, None):
        once_backward_ends(on_wait)
    return get_future(work)


def _note_functional_op(schema: Any, pass_on: Kernel) -> Kernel:
    position = [each.name for each in schema.arguments].index("reduce_op")

    def kernel(keys: Any, *arguments: Any) -> Any:
        try:
            caller.functional_op = arguments[position].upper()
            return pass_on(keys, *arguments)
        finally:
            caller.functional_op = None

    return kernel


_OP_NAMES = {kind.value: name for name, kind in _c10d.ReduceOp.RedOpType.__members__.items()}
_SUM = _c10d.ReduceOp.SUM


def read_boxed_op(boxed: Any, given: Sequence[Any] | None) -> tuple[str | None, Any]:
    """The name of the `ReduceOp` that a kernel has got, and a `PREMUL_SUM`'s factor. None for what cannot be known.

    The box never shows the factor, and in older versions of torch it shows nothing. `given` is as in `_Caller`.
    """
    if given is not None:
        for argument in reversed(given):
            op: Any = getattr(argument, "reduceOp", argument)
            if type(op) is _c10d.ReduceOp:
                if op == _SUM:  # much faster than reading it
                    return "SUM", None
                kind, factor = op.__getstate__()
                return _OP_NAMES[kind.value], factor
            if type(op) is _c10d.ReduceOp.RedOpType:
                return _OP_NAMES[op.value], None
        return "SUM", None  # the default of the methods' short forms
    if boxed._has_method("op"):
        return _OP_NAMES[boxed.op()], None
    return caller.functional_op or ("SUM" if is_called_by_ddp() else None), None


def is_called_by_ddp() -> bool:
    """Its C++ runs in the hook of a gradient's accumulation, at the end of backward, or for its own Python code."""
    if running_backward() is not None:
        node = _C._current_autograd_node()
        return node is None or node.name().endswith("AccumulateGrad")
    return caller_of(sys._getframe()).file == torch.nn.parallel.distributed.__file__


@_needed_for("--check-replicas")
def watch_ddp(on_forward: Callable[[Any], None]) -> None:
    owner: Any = torch.nn.parallel.DistributedDataParallel
    prepare, note = owner._pre_forward, keep_from_compiler(on_forward)

    @functools.wraps(prepare)
    def note_and_prepare(ddp: Any, *inputs: Any, **options: Any) -> Any:
        note(ddp)
        return prepare(ddp, *inputs, **options)

    owner._pre_forward = note_and_prepare


def replicated_parameters(ddp: Any) -> dict[str, torch.Tensor]:
    """Those that a `DistributedDataParallel` keeps alike. None within `Join`, where some ranks have stopped."""
    ignored = ddp.parameters_to_ignore
    named = () if ddp._join_config.enable else ddp.module.named_parameters()
    return {name: parameter for name, parameter in named if name not in ignored}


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


def once_backward_ends(note_wait: Callable[[], None]) -> None:
    """For a wait that cannot be seen. DDP waits for its buckets at the end of backward, and other code soon."""
    if running_backward() is None:
        note_wait()
    else:
        call_after_backward(note_wait)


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
