"""A torch `ProcessGroup` whose operations are rankgroup's. It serves the "rankgroup" backend and `as_process_group`."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
import torch.distributed as dist

from ..._api import current
from ..._api.dispatch import CallBuilder
from ..._api.point_to_point import find_sender, start_message
from ..._collectives import transforms
from ..._collectives.arithmetic import result_dtype
from ..._collectives.barrier import Barrier
from ..._collectives.move import AllGather, AllToAll, Broadcast
from ..._collectives.outputs import misfit
from ..._collectives.reduce import Reduce, ReduceScatter
from ..._collectives.tensors import checked, describe, plain
from ..._communicator.operation import Operation
from ..._errors import GroupBrokenError, OutputError, PeerTimeoutError
from ..._future import Future
from ..._transport.interface import EngineCall
from ..._values.move import GatherValues
from ...torch import private
from ...torch.arguments import read_op
from .conventions import Tensors, detached, fill_with_sparse_sum, for_nccl, inner, listed, op_of, shares
from .pass_through import PassThrough
from .work import Work, as_runtime_error

NAME = "rankgroup"

_ProcessGroup: Any = dist.ProcessGroup  # whose stubs lack the overloads that C++ calls


NewGroup: TypeAlias = Callable[[Sequence[int], str, timedelta | None], "Adapter"]
"""Makes a group from its world ranks, its name and its timeout."""


def _nothing(result: object) -> None:
    pass


class Identity(NamedTuple):
    """Collectives match only those with the same `context`, and messages those with the same `message_context`."""

    ranks: tuple[int, ...]  # world ranks, in the group's order
    own_rank: int
    name: str
    context: str
    message_context: str


class Adapter(_ProcessGroup):  # type: ignore[misc]
    """Ranks are positions in the group, as in torch. It is also its own backend, for callers that ask for that."""

    supports_coalescing = supports_splitting = False  # with these, torch takes paths that are meant for NCCL
    is_rankgroups = True
    group_desc = "undefined"
    _is_destroyed = False
    _collectives_made = 0

    def __init__(
        self, identity: Identity, new_group: NewGroup, store: dist.Store, release: Callable[[], None] | None
    ) -> None:
        """`release` is called when the program destroys the group."""
        self._ranks, self._own_rank, self._name, self._context, self._message_context = identity
        super().__init__(self._ranks.index(self._own_rank), len(self._ranks))
        self._new_group, self._store, self._release = new_group, store, release
        self._timeout: float | None = None
        self._coalesced: list[Work] | None = None
        self._latest_search: dict[int, Future[None]] = {}  # for a sender, by tag
        # DDP's `join` passes the Work of a one-element all_reduce to C++, and drops its own reference.
        # Without the Python object that Work would never complete, so the recent ones are kept here.
        self._kept_for_join: deque[Work] = deque(maxlen=64)

    # What torch asks of a group.

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self.group_desc

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description

    def _get_backend(self, device: torch.device) -> Adapter:
        if private.is_destroying(sys._getframe(1)):
            self.shutdown()
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives_made

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta | None) -> None:
        self._timeout = _seconds(timeout)

    def shutdown(self) -> None:
        """What `dist.destroy_process_group` calls."""
        if self._release and not self._is_destroyed:
            self._is_destroyed = True
            self._release()

    def new_group(
        self, ranks: Sequence[int], *, group_name: str, timeout: timedelta | None = None, **_: Any
    ) -> Adapter | None:
        """What `dist.new_group` calls on the default group."""
        return self._new_group(ranks, group_name, timeout) if self._own_rank in ranks else None

    def split_group(
        self, ranks: Sequence[int], timeout: timedelta | None = None, opts: Any = None, group_name: str = "", **_: Any
    ) -> Adapter | None:
        world_ranks = [self._ranks[rank] for rank in ranks]
        return self.new_group(
            world_ranks, group_name=group_name or f"{self._name}:split:{list(ranks)}", timeout=timeout
        )

    def merge_remote_group(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("rankgroup's ProcessGroup has no merge_remote_group, since it cannot join two jobs")

    # Collectives.

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = dist.ReduceOp.SUM) -> dist.Work:
        tensors = listed(tensors)
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts, op_of(opts, op, ()))
        with self._call("all_reduce_", opts, op=op_of(opts, op, tensors), is_in_place=True) as call:
            given = [*map(checked, tensors)]
            operation = Reduce(given, given, call.op, checks=call.checks)
            work = self._run(call, operation, tensors, for_nccl("allreduce", opts, tensors, tensors))
        if getattr(opts, "asyncOp", True) and len(tensors) == 1 and tensors[0].numel() == 1:
            self._kept_for_join.append(work)
        return work

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        tensors = listed(tensors)
        with self._call("broadcast_", opts, root=("src", self._root(opts, root)), is_in_place=True) as call:
            operation = Broadcast([*map(checked, tensors)], call.root, checks=call.checks)
            return self._run(call, operation, tensors, for_nccl("broadcast", opts, tensors, tensors))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = "sum", *, root: int = 0) -> dist.Work:
        tensors = listed(tensors)
        with self._call("reduce", opts, op=op_of(opts, op, tensors), root=("dst", self._root(opts, root))) as call:
            given = detached(tensors)
            return self._run(call, Reduce(given, given, call.op, call.root), tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self.allgather_coalesced([[each] for each in inner(outputs)], listed(inputs)[:1], opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        with self._call("all_gather", opts) as call:
            operation = AllGather(detached(inputs), self._one_each([*map(detached, outputs)]))
            return self._run(call, operation, [*chain.from_iterable(outputs)])

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        with self._call("all_gather", opts) as call:
            for output, tensor in zip(outputs, tensors, strict=True):
                if (output.dtype, output.numel()) != (tensor.dtype, len(self._ranks) * tensor.numel()):
                    raise misfit(output, f"{len(self._ranks)} x {describe(tensor)}")
            operation = AllGather(detached(tensors), self._shares(outputs))
            return self._run(call, operation, outputs, for_nccl("_allgather_base", opts, outputs, *outputs, *tensors))

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        with self._call("gather", opts, root=("dst", self._root(opts, root))) as call:
            sent, received = self._rooted(call, listed(inputs)[:1], inner(outputs))
            return self._run(call, AllToAll(sent, received), inner(outputs))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        with self._call("scatter", opts, root=("src", self._root(opts, root))) as call:
            received, sent = self._rooted(call, listed(outputs), inner(inputs))
            return self._run(call, AllToAll(sent, received), listed(outputs))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, op: Any = "sum") -> dist.Work:
        outputs, parts = listed(outputs), inner(inputs)
        with self._call("reduce_scatter", opts, op=op_of(opts, op, parts)) as call:
            return self._run(call, ReduceScatter(self._singly(parts), detached(outputs), call.op, call.group), outputs)

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        with self._call("reduce_scatter", opts, op=op_of(opts, "sum", tensors)) as call:
            direct = for_nccl("_reduce_scatter_base", opts, outputs, *outputs, *tensors)
            if direct and call.op == "mean" and result_dtype(outputs[0].dtype, "mean") is not outputs[0].dtype:
                # NCCL truncates a mean of integers. Ours is a float, which is refused if the members have no NCCL.
                operation = ReduceScatter(self._shares(tensors), None, call.op, call.group)
                return self._run(call, operation, outputs, direct, partial(_refuse_if_staged, outputs[0]))
            operation = ReduceScatter(self._shares(tensors), detached(outputs), call.op, call.group)
            return self._run(call, operation, outputs, direct)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        with self._call("all_to_all", opts) as call:
            return self._run(call, AllToAll(self._singly(inputs), self._singly(outputs)), outputs)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> dist.Work:
        with self._call("all_to_all", opts) as call:
            return self._run(call, AllToAll(self._split(tensor, sent), self._split(output, received)), [output])

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run(self._call("barrier", opts), Barrier(), [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """A timeout always names every missing rank, on every rank."""
        options: Any = dist.BarrierOptions()
        if timeout is not None:
            options.timeout = max(timeout, timedelta(milliseconds=1))  # zero would mean none
        self.barrier(options).wait()

    # Their other names in some versions of torch.
    allreduce_coalesced = allreduce
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _set_default_timeout = set_timeout

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        """The calls have already been started, one by one."""
        works, self._coalesced = self._coalesced or [], None
        outputs = [tensor for work in works for tensor in work.result()]
        return Work.on_a_thread(outputs, lambda _: [work.wait() for work in works])

    # Messages.

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> dist.Work:
        self._require_alive()
        pending = start_message(self._message_context, "send", detached(tensors), self._ranks[dst], tag, self._timeout)
        return self._started(Work.of(pending, [], _nothing))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        self._require_alive()
        pending = start_message(self._message_context, "recv", detached(tensors), self._ranks[src], tag, self._timeout)
        work = Work.of(pending, tensors, _nothing)
        work.source = src
        return self._started(work)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        """Those with one tag look for their senders in turn, so that no two find the same send."""
        previous, search = self._latest_search.get(tag), Future[None]()
        self._latest_search[tag] = search
        peers = [rank for rank in self._ranks if rank != self._own_rank]

        def receive(work: Work) -> None:
            with contextlib.ExitStack() as stack:
                stack.callback(search.set_result, None)
                if previous:
                    previous.result()
                work.source = self._ranks.index(find_sender(self._message_context, peers, tag, self._timeout))
                receiving = self.recv(tensors, work.source, tag)
            receiving.wait()

        return self._started(Work.on_a_thread(tensors, receive))

    def _allreduce_sparse(self, tensor: torch.Tensor, opts: Any, op: Any) -> dist.Work:
        if read_op(op) != "SUM":
            raise ValueError(f"all_reduce: sparse tensors can only be summed, got {read_op(op) or op}")
        summed = tensor.detach().coalesce()
        agreed = f"sparse {str(tensor.dtype)[6:]}{list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"

        def store(parts: Sequence[Tensors]) -> None:
            fill_with_sparse_sum(tensor, parts)

        with torch.no_grad(), self._call("all_gather", opts) as call:
            operation = GatherValues([summed.indices(), summed.values()], None, None, allow_pickle=False)
            operation.fields = (("value", agreed),)
            return self._run(call, operation, [tensor], store=store)

    def _call(self, name: str, opts: Any, **options: Any) -> CallBuilder:
        self._require_alive()
        self._collectives_made += 1
        group = current.job().resolve(self._ranks, self._context)
        timeout = _seconds(getattr(opts, "timeout", None)) or self._timeout
        return CallBuilder(name, group, timeout, getattr(opts, "asyncOp", True), **options)

    def _run(
        self,
        call: CallBuilder,
        operation: Operation,
        outputs: Tensors,
        direct: EngineCall | None = None,
        store: Callable[[Any], object] = _nothing,
    ) -> Work:
        """`direct` is the same call, if NCCL can take it as it is. `store` is given the operation's result."""
        if direct and call.group.order is None and call.job.backend.staging_reason is None:
            operation = PassThrough(direct, operation)
        try:
            result = call.run(operation)
        except PeerTimeoutError as error:
            raise as_runtime_error(error) from error.__cause__
        if call.is_async:
            return self._started(Work.of(result, outputs, store).keep_if_for_cpp())
        store(result)
        return Work(outputs).keep_if_for_cpp()

    def _require_alive(self) -> None:
        if self._is_destroyed:  # a later group may have its context
            raise GroupBrokenError("this ProcessGroup has been destroyed; create it again, and whatever uses it")

    def _started(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _root(self, opts: Any, root: int) -> int:
        """The short forms of torch's methods pass the root in the place of `opts`, or by name."""
        return self._ranks[getattr(opts, "rootRank", root if opts is None else opts)]

    def _one_each(self, lists: Sequence[Tensors]) -> Sequence[Tensors]:
        if len(lists) != len(self._ranks):
            raise OutputError(f"the list must hold {len(self._ranks)} tensors, one for each member, got {len(lists)}")
        return lists

    def _singly(self, tensors: Tensors) -> Sequence[Tensors]:
        return self._one_each([[each] for each in detached(tensors)])

    def _shares(self, wholes: Tensors) -> Sequence[Tensors]:
        return [*zip(*(shares(whole, len(self._ranks)) for whole in wholes), strict=True)]

    def _split(self, tensor: torch.Tensor, sizes: list[int]) -> Sequence[Tensors]:
        equal = [len(tensor) // len(self._ranks)] * len(self._ranks)
        with transforms.suspended():
            return self._singly(plain(tensor).split_with_sizes(sizes or equal))

    def _rooted(self, call: CallBuilder, own: Tensors, all: Tensors) -> tuple[Sequence[Tensors], Sequence[Tensors]]:
        """By member: what this rank exchanges with the root, and what it exchanges with each member as the root."""
        with_root = [detached(own) if member == call.root else [] for member in range(len(self._ranks))]
        return with_root, self._singly(all) if call.group.position == call.root else [[] for _ in self._ranks]


def _refuse_if_staged(output: torch.Tensor, results: Tensors | None) -> None:
    if results is not None:
        raise misfit(output, describe(results[0]))


def _seconds(timeout: timedelta | None) -> float | None:
    """torch's options hold a negative timeout unless the caller has set one."""
    return timeout.total_seconds() if timeout and timeout.total_seconds() > 0 else None
