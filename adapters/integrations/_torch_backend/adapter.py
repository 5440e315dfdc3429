"""A torch `ProcessGroup` whose operations are rankgroup's. It serves the "rankgroup" backend and `as_process_group`."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
import torch.distributed as dist

from ..._api import collectives, point_to_point
from ..._api.dispatch import InContext, dispatch
from ..._collectives.into import AllGatherInto, ReduceScatterInto
from ..._communicator.identity import ResolvedGroup
from ..._errors import GroupBrokenError, PeerTimeoutError
from ..._future import Future
from ..._transport.interface import EngineCall
from ...torch import private
from ...torch.arguments import read_op
from .conventions import (
    Tensors,
    counts,
    fill,
    fill_with_sparse_sum,
    flat,
    for_nccl,
    inner,
    is_share_of,
    listed,
    op_of,
    with_a_dim,
)
from .work import Work, as_runtime_error

NAME = "rankgroup"

_UNCHANGED = contextlib.nullcontext()
_ProcessGroup: Any = dist.ProcessGroup  # whose stubs lack the overloads that C++ calls


NewGroup: TypeAlias = Callable[[Sequence[int], str, timedelta | None], "Adapter"]
"""Makes a group from its world ranks, its name and its timeout."""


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
        direct = for_nccl("allreduce", opts, tensors, tensors)
        work = self._run_in_place(collectives.all_reduce_, opts, tensors, op_of(opts, op, tensors), direct)
        if getattr(opts, "asyncOp", True) and len(tensors) == 1 and tensors[0].numel() == 1:
            self._kept_for_join.append(work)
        return work

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        tensors = listed(tensors)
        direct = for_nccl("broadcast", opts, tensors, tensors)
        return self._run_in_place(collectives.broadcast_, opts, tensors, self._root(opts, root), direct)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = "sum", *, root: int = 0) -> dist.Work:
        tensors = listed(tensors)
        root, op = self._root(opts, root), op_of(opts, op, tensors)
        return self._run(
            collectives.reduce, opts, tensors, with_a_dim(tensors), root, op=op, agreed=_lone_count(tensors)
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run(collectives.all_gather, opts, inner(outputs), listed(inputs)[0], agreed=counts(inner(outputs)))

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        everyones = [*chain.from_iterable(outputs)]

        def store(values: Any) -> None:
            fill("all_gather", everyones, [*chain.from_iterable(values)])

        return self._run(collectives.all_gather, opts, everyones, list(inputs), agreed=counts(everyones), store=store)

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        if len(tensors) == len(outputs) == 1 and is_share_of(tensors[0], outputs[0], len(self._ranks)):
            return self._run(_all_gather_into, opts, outputs, *outputs, *tensors, agreed=counts(outputs))
        value, direct = with_a_dim(flat(tensors)), for_nccl("_allgather_base", opts, outputs, *outputs, *tensors)
        return self._run(collectives.all_gather, opts, outputs, value, dim=0, agreed=counts(outputs), direct=direct)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        return self._run(collectives.gather, opts, inner(outputs), listed(inputs)[0], self._root(opts, root))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        return self._run(collectives.scatter, opts, listed(outputs), inner(inputs) or None, self._root(opts, root))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, op: Any = "sum") -> dist.Work:
        parts = flat(inner(inputs))
        op, sizes = op_of(opts, op, parts), map(len, parts)
        return self._run(collectives.reduce_scatter, opts, listed(outputs), torch.cat(parts), op, sizes=sizes)

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        op = op_of(opts, "sum", tensors)
        if len(tensors) == len(outputs) == 1 and is_share_of(outputs[0], tensors[0], len(self._ranks)):
            return self._run(_reduce_scatter_into, opts, outputs, *outputs, *tensors, op, agreed=counts(tensors))
        value, direct = with_a_dim(flat(tensors)), for_nccl("_reduce_scatter_base", opts, outputs, *outputs, *tensors)
        return self._run(collectives.reduce_scatter, opts, outputs, value, op, direct=direct)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(collectives.all_to_all, opts, outputs, inputs)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> dist.Work:
        parts = self._split(output, received)

        def store(values: Tensors) -> None:
            fill("all_to_all", parts, values)

        return self._run(collectives.all_to_all, opts, [output], self._split(tensor, sent), store=store)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run(collectives.barrier, opts, [])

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
        value = [each.detach() for each in tensors]
        pending = point_to_point.start_message(
            self._message_context, "send", self._ranks[dst], tag, self._timeout, value
        )
        return self._started(Work.of(pending, [], lambda result: None))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        self._require_alive()
        pending = point_to_point.start_message(self._message_context, "recv", self._ranks[src], tag, self._timeout)
        work = Work.of(pending, tensors, lambda result: fill("recv", tensors, result))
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
                work.source = self._ranks.index(
                    point_to_point.find_sender(self._message_context, peers, tag, self._timeout)
                )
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

        return self._run(
            collectives.all_gather, opts, [tensor], [summed.indices(), summed.values()], agreed=agreed, store=store
        )

    def _run_in_place(
        self, call: Callable[..., Any], opts: Any, tensors: Tensors, argument: Any, direct: EngineCall | None
    ) -> Work:
        value, agreed = with_a_dim(tensors), _lone_count(tensors)
        return self._run(call, opts, tensors, value, argument, agreed=agreed, store=_nothing, direct=direct)

    def _run(
        self,
        call: Callable[..., Any],
        opts: Any,
        outputs: Tensors,
        *arguments: Any,
        agreed: str = "",
        store: Callable[[Any], object] | None = None,
        direct: EngineCall | None = None,
        **options: Any,
    ) -> Work:
        """The members compare `agreed`, if given, in place of their values. `store` puts the result into `outputs`."""

        def fill_outputs(result: Any) -> None:
            if result is not None:
                fill(call.__name__, outputs, listed(result))

        self._require_alive()
        self._collectives_made += 1
        options["group"] = InContext(self._ranks, self._context, agreed, direct)
        options["timeout"] = _seconds(getattr(opts, "timeout", None)) or self._timeout
        async_op, store = getattr(opts, "asyncOp", True), store or fill_outputs
        try:
            with torch.no_grad() if torch.is_grad_enabled() else _UNCHANGED:
                result = call(*arguments, **options, async_op=async_op)
        except PeerTimeoutError as error:
            raise as_runtime_error(error) from error.__cause__
        if async_op:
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

    def _split(self, tensor: torch.Tensor, sizes: list[int]) -> Tensors:
        return tensor.detach().split_with_sizes(sizes or [len(tensor) // len(self._ranks)] * len(self._ranks))


def _all_gather_into(output: torch.Tensor, source: torch.Tensor, *, group: Any, timeout: Any, async_op: bool) -> Any:
    return dispatch("all_gather", lambda *_: AllGatherInto(output, source), group, timeout, async_op)


def _reduce_scatter_into(
    output: torch.Tensor, source: torch.Tensor, op: Any, *, group: Any, timeout: Any, async_op: bool
) -> Any:
    def build(resolved: ResolvedGroup, op: str, *_: object) -> ReduceScatterInto:
        return ReduceScatterInto(output, source, op)

    return dispatch("reduce_scatter", build, group, timeout, async_op, op=op)


def _lone_count(tensors: Tensors) -> str:
    """Several tensors keep their own description, which also says which of them are tied."""
    return counts(tensors) if len(tensors) == 1 else ""


def _seconds(timeout: timedelta | None) -> float | None:
    """torch's options hold a negative timeout unless the caller has set one."""
    return timeout.total_seconds() if timeout and timeout.total_seconds() > 0 else None


def _nothing(result: object) -> None:
    pass
