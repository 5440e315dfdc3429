"""A torch `ProcessGroup` whose operations are rankgroup's, for the backends that have none."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from .._transport.backend import Members
from .arguments import read_op
from .work import Work

Tensors = Sequence[torch.Tensor]

NAME = "rankgroup"

_ProcessGroup: Any = dist.ProcessGroup  # whose stubs lack the overloads that C++ calls

_LACKING = {
    "recv_anysource": "recv without a src",
    "monitored_barrier": "monitored_barrier (its barrier already names the ranks that are missing)",
    "allgather_coalesced": "all_gather_coalesced",
    "_start_coalescing": "coalescing",
    "split_group": "split_group (pass the ranks to as_process_group)",
    "merge_remote_group": "merge_remote_group",
}


class Api(NamedTuple):
    """The library's calls, passed in because this folder may not import them."""

    collectives: Any
    in_context: Callable[[Members, str], Any]  # makes the `group` argument for a communicator of its own
    start_message: Callable[..., Any]
    release: Callable[[Any], None]  # frees such a group without waiting


class Adapter(_ProcessGroup):  # type: ignore[misc]
    """Ranks are positions in `members`, as in torch.

    Its collectives match only those with the same `context`, and its messages those with the same `message_context`.
    """

    supports_coalescing = supports_splitting = False

    def __init__(self, members: Members, rank: int, name: str, api: Api, context: str, message_context: str) -> None:
        super().__init__(members.index(rank), len(members))
        self._members, self._own_rank, self._name, self._api = members, rank, name, api
        self._context, self._message_context = context, message_context
        self._group = api.in_context(members, context)
        self._created: Counter[Members] = Counter()
        # DDP's `join` passes the Work of a one-element all_reduce to C++, and drops its own reference.
        # Without the Python object that Work would never complete, so the recent ones are kept here.
        self._counts: deque[Work] = deque(maxlen=64)

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> Adapter:
        return self

    def shutdown(self) -> None:
        """What `dist.destroy_process_group` calls."""
        if self._context:
            self._api.release(self._group)

    def new_group(self, ranks: Sequence[int], *, group_name: str, **_: Any) -> Adapter | None:
        """What `dist.new_group` calls on the default group."""
        if self._own_rank not in ranks:
            return None
        # torch's name for the group may differ between its members, so number the groups with these members instead.
        self._created[members := tuple(sorted(ranks))] += 1
        context = f"group{self._created[members]}"
        # A pair of ranks may be in groups with different members, so its context has to name those too.
        for_messages = f"{context}-of-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        return Adapter(tuple(ranks), self._own_rank, group_name, self._api, context, for_messages)

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = dist.ReduceOp.SUM) -> dist.Work:
        tensors, op = _listed(tensors), _op(opts, op)
        if all(each.dtype is torch.bool for each in tensors) and read_op(op) == "SUM":
            op = "max"  # torch's sum of bools is a bool
        work = self._run("all_reduce_", opts, tensors, _with_a_dim(tensors), op, in_place=True)
        if getattr(opts, "asyncOp", True) and sum(each.numel() for each in tensors) == 1:
            self._counts.append(work)
        return work

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        tensors = _listed(tensors)
        return self._run("broadcast_", opts, tensors, _with_a_dim(tensors), self._root(opts, root), in_place=True)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = "sum", *, root: int = 0) -> dist.Work:
        tensors = _listed(tensors)
        return self._run("reduce", opts, tensors, _with_a_dim(tensors), self._root(opts, root), op=_op(opts, op))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run("all_gather", opts, _inner(outputs), _listed(inputs)[0])

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_gather", opts, outputs, list(tensors), dim=0)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        return self._run("gather", opts, _inner(outputs), _listed(inputs)[0], self._root(opts, root))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> dist.Work:
        return self._run("scatter", opts, _listed(outputs), _inner(inputs) or None, self._root(opts, root))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, op: Any = "sum") -> dist.Work:
        parts, op = [each.detach().reshape(-1) for each in _inner(inputs)], _op(opts, op)
        return self._run("reduce_scatter", opts, _listed(outputs), torch.cat(parts), op, sizes=map(len, parts))

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        flat = [each.detach().reshape(-1) for each in tensors]
        return self._run("reduce_scatter", opts, outputs, flat, _op(opts, "sum"))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_to_all", opts, outputs, inputs)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> dist.Work:
        return self.alltoall(self._split(output, received), self._split(tensor, sent), opts)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run("barrier", opts, [])

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> dist.Work:
        value = [each.detach() for each in tensors]
        pending = self._api.start_message(self._message_context, "send", self._members[dst], tag, value)
        return Work.of(pending, [], lambda result: None)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        pending = self._api.start_message(self._message_context, "recv", self._members[src], tag)
        return Work.of(pending, tensors, lambda result: _copy("recv", tensors, result))

    # Their names in older versions of torch.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _run(
        self, name: str, opts: Any, outputs: Tensors, *arguments: Any, in_place: bool = False, **options: Any
    ) -> Work:
        def store(result: Any) -> None:
            if not in_place and result is not None:
                _copy(name, outputs, _listed(result))

        limit = getattr(opts, "timeout", None)  # negative unless the caller has set it
        options |= {"group": self._group, "timeout": limit if limit and limit.total_seconds() > 0 else None}
        async_op = getattr(opts, "asyncOp", True)
        with torch.no_grad():
            result = getattr(self._api.collectives, name)(*arguments, **options, async_op=async_op)
        if async_op:
            return Work.of(result, outputs, store).keep_if_for_cpp()
        store(result)
        return Work(outputs).keep_if_for_cpp()

    def _root(self, opts: Any, root: int) -> int:
        """The short forms of torch's methods pass the root or the op in the place of `opts`, or by name."""
        return self._members[getattr(opts, "rootRank", root if opts is None else opts)]

    def _split(self, tensor: torch.Tensor, sizes: list[int]) -> Tensors:
        return tensor.detach().split_with_sizes(sizes or [len(tensor) // len(self._members)] * len(self._members))


def _lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"the ProcessGroup from rankgroup.as_process_group has no {what}")

    return refuse


for _method, _what in _LACKING.items():
    setattr(Adapter, _method, _lacking(_what))


def register_name() -> None:
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _new_group, extended_api=True, devices=["cpu", "cuda"])


def _new_group(request: Any, options: Any) -> Adapter | None:
    """What `dist.new_group` calls on the versions of torch that do not ask the default group."""
    if not isinstance(world := dist.group.WORLD, Adapter):
        raise NotImplementedError(f"torch's {NAME!r} backend is made only by rankgroup.as_process_group")
    return world.new_group(request.global_ranks_in_group, group_name=request.group_id)


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _inner(tensors: Any) -> list[torch.Tensor]:
    """torch wraps a list in another, a remnant of multi-device processes."""
    return _listed(tensors[0] if tensors and not isinstance(tensors[0], torch.Tensor) else tensors)


def _with_a_dim(tensors: Tensors) -> list[torch.Tensor]:
    """To torch, a 0-d tensor on one rank matches a tensor of length 1 on another."""
    return [each if each.ndim else each.detach()[None] for each in tensors]


def _op(opts: Any, op: Any) -> Any:
    return getattr(opts, "reduceOp", op if opts is None or isinstance(opts, int) else opts)


def _copy(name: str, outputs: Tensors, results: Tensors) -> None:
    """torch's calls fill tensors of the same number of elements, whatever their shape."""
    for output, result in zip(outputs, results, strict=True):
        if (output.dtype, output.numel()) != (result.dtype, result.numel()):
            given, arrived = (f"{each.dtype}{list(each.shape)}" for each in (output, result))
            raise ValueError(f"{name}: the output is {given}, but the result is {arrived}")
        with torch.inference_mode(output.is_inference()):
            output.detach().copy_(result.view(output.shape))
