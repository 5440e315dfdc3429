"""A torch `ProcessGroup` whose operations are rankgroup's, for the backends that have none."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._base import threads
from .._base.backend import Members

Tensors = Sequence[torch.Tensor]

NAME = "rankgroup"

_ProcessGroup: Any = dist.ProcessGroup  # whose stubs lack the overloads that C++ calls

_LACKING = {
    "recv_anysource": "recv without a src",
    "monitored_barrier": "monitored_barrier (its barrier already names the ranks that are missing)",
    "allgather_coalesced": "all_gather_coalesced",
    "all_gather_single_coalesced": "coalesced all_gather",
    "reduce_scatter_single_coalesced": "coalesced reduce_scatter",
    "_start_coalescing": "coalescing",
    "split_group": "split_group (pass the ranks to as_process_group)",
    "merge_remote_group": "merge_remote_group",
}


class _Work(dist.Work):
    """`pending` is a rankgroup `Work`, whose result `store` puts into the caller's `outputs`."""

    def __init__(self, pending: Any, outputs: Tensors, store: Callable[[Any], None]) -> None:
        super().__init__()
        self._pending, self._outputs, self._store = pending, list(outputs), store
        self._storing = threading.Lock()

    def wait(self, timeout: object = None) -> bool:
        """The call's own deadline bounds the wait."""
        with self._storing:
            if self._pending is not None:
                self._store(self._pending.wait())
                self._pending = None
        return True

    def is_completed(self) -> bool:
        pending = self._pending
        return pending is None or (pending.done() and self.wait())

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        devices: Any = list({each.device for each in self._outputs if not each.is_cpu})
        ended: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # Only an error raised in a callback is one to DistributedDataParallel's C++.
        future: torch.futures.Future[Any] = ended.then(lambda done: done.value())

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(self._outputs)

        # Not the lane's thread: a callback may make a call on this group, and wait for it.
        threads.start("future", complete)
        return future


class Adapter(_ProcessGroup):  # type: ignore[misc]
    """`api` is the package, which lies above this folder. Ranks are positions in `members`, as torch's are."""

    supports_coalescing = supports_splitting = False

    def __init__(self, members: Members, rank: int, name: str, api: Any) -> None:
        super().__init__(members.index(rank), len(members))
        self._members, self._name, self._api = members, name, api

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
        pass

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        return self._run("all_reduce_", opts, tensors, tensors, _op(opts), in_place=True)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        return self._run("broadcast_", opts, tensors, tensors, self._root(opts), in_place=True)

    def reduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        return self._run("reduce", opts, _listed(tensors), _listed(tensors), self._root(opts), op=_op(opts))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run("all_gather", opts, _inner(outputs), _listed(inputs)[0])

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self._run("all_gather", opts, [output], tensor, dim=0)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run("gather", opts, _inner(outputs), _listed(inputs)[0], self._root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run("scatter", opts, _listed(outputs), _inner(inputs) or None, self._root(opts))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        parts = [each.detach().reshape(-1) for each in _inner(inputs)]
        return self._run("reduce_scatter", opts, _listed(outputs), torch.cat(parts), _op(opts), sizes=map(len, parts))

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> dist.Work:
        return self._run("reduce_scatter", opts, [output], tensor.detach().reshape(-1), _op(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_to_all", opts, outputs, inputs)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> dist.Work:
        return self.alltoall(self._split(output, received), self._split(tensor, sent), opts)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run("barrier", opts, [])

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> dist.Work:
        pending = self._api.send([each.detach() for each in tensors], self._members[dst], tag=tag, async_op=True)
        return _Work(pending, [], lambda result: None)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        pending = self._api.recv(self._members[src], tag=tag, async_op=True)
        return _Work(pending, tensors, lambda result: _copy("recv", tensors, result))

    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

    def _run(
        self, name: str, opts: Any, outputs: Tensors, *arguments: Any, in_place: bool = False, **options: Any
    ) -> dist.Work:
        def store(result: Any) -> None:
            if not in_place and result is not None:
                _copy(name, outputs, _listed(result))

        limit = getattr(opts, "timeout", None)  # negative unless the caller has set it
        options |= {"group": self._members, "timeout": limit if limit and limit.total_seconds() > 0 else None}
        async_op = getattr(opts, "asyncOp", True)
        with torch.no_grad():
            result = getattr(self._api, name)(*arguments, **options, async_op=async_op)
        if not async_op:
            store(result)
        return _Work(result if async_op else None, outputs, store)

    def _root(self, opts: Any) -> int:
        return self._members[getattr(opts, "rootRank", opts or 0)]

    def _split(self, tensor: torch.Tensor, sizes: list[int]) -> Tensors:
        return tensor.detach().split_with_sizes(sizes or [len(tensor) // len(self._members)] * len(self._members))


def _lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"the ProcessGroup from rankgroup.as_process_group has no {what}")

    return refuse


for _method, _what in _LACKING.items():
    setattr(Adapter, _method, _lacking(_what))


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _inner(tensors: Any) -> list[torch.Tensor]:
    """torch wraps a list in another, for the time when a process had several devices."""
    return _listed(tensors[0] if tensors and not isinstance(tensors[0], torch.Tensor) else tensors)


def _op(opts: Any) -> Any:
    return getattr(opts, "reduceOp", "sum" if opts is None else opts)


def _copy(name: str, outputs: Tensors, results: Tensors) -> None:
    """torch's calls fill tensors of the same number of elements, whatever their shape."""
    for output, result in zip(outputs, results, strict=True):
        if (output.dtype, output.numel()) != (result.dtype, result.numel()):
            given, arrived = (f"{each.dtype}{list(each.shape)}" for each in (output, result))
            raise ValueError(f"{name}: the output is {given}, but the result is {arrived}")
        with torch.inference_mode(output.is_inference()):
            output.detach().copy_(result.view(output.shape))
