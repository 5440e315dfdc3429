"""The route on which a call goes to the group's stock backend, unchanged: that of GPU tensors, and of `--observe`."""

import sys
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from threading import get_ident
from time import monotonic
from typing import Any, NamedTuple

import torch

from ..._api.dispatch import CallBuilder
from ..._cache import Cache
from ..._call_site import site_of, waiting_thread
from ..._collectives.barrier import Barrier
from ..._collectives.tensors import describe_counts, spec
from ..._communicator.call import Call, Envelope, Fields, Leaves, Signature, new_signature
from ..._communicator.history import History
from ..._communicator.ranks import ResolvedGroup, resolve
from ..._communicator.trace_files import STOCK
from ..._errors import PeerTimeoutError
from ...torch.private import Kernel, caller, is_called_by_ddp, once_backward_ends
from .request import Request
from .served_group import ServedGroup
from .work import as_runtime_error

_OPS = {"AVG": "mean", "PRODUCT": "prod"}
_dtype_and_shape = attrgetter("dtype", "shape")


class _Description(NamedTuple):
    signature: Signature
    fields: Fields
    leaves: Leaves


_descriptions: Cache[_Description] = Cache()


def observe(group: ServedGroup, request: Request, device: str, pass_on: Kernel, keys: Any, given: Sequence[Any]) -> Any:
    """Record the call, and return what `pass_on` does."""
    job, backend = group.job, group.backend_of[device]
    history = group.histories.get(backend) or _open_history(group, backend)
    if device != "cpu" and _is_capturing(device):
        history.status = "unreliable"  # the graph's replays cannot be seen, and a peer may make them as plain calls
        return pass_on(keys, *given)
    # The program's own store may hold records from an earlier run, so there nothing can be compared afterwards.
    is_borrowed = job.store.holder == "program" and job.size > 1
    if request.is_message:
        if not is_borrowed:
            _record_message(group, request, backend)
        return pass_on(keys, *given)
    if is_borrowed or job.settings.checks == "strict":
        check(group, request, backend)
        return pass_on(keys, *given)
    call = _new_call(group, group.resolved, request, request.timeout)
    job.communicators.observer.add_collective(history, call, is_launch=backend != "cpu")
    try:
        return pass_on(keys, *given)
    except (RuntimeError, TypeError, ValueError):
        history.withdraw(call)
        raise


def check(group: ServedGroup, request: Request, backend: str) -> None:
    """Wait for the other members, and raise on all of them unless they make the same call."""
    resolved, operation = group.job.resolve(group.ranks, group.context_on(backend)), Barrier()
    _, operation.fields, operation.leaves = _describe(group, resolved, request)
    try:
        CallBuilder(request.kind.name, resolved, group.timeout(request, backend), async_op=False).run(operation)
    except PeerTimeoutError as error:
        raise as_runtime_error(error) from error.__cause__


def _open_history(group: ServedGroup, backend: str) -> History:
    name, timeout = f"{group.name}-{backend}-calls", partial(group.default_timeout, backend)
    history = group.job.communicators.observer.open(History(name, group.ranks, group.job.rank, timeout))
    return group.histories.setdefault(backend, history)


def _is_capturing(device: str) -> bool:
    is_capturing = getattr(getattr(torch, device), "is_current_stream_capturing", None)
    return bool(is_capturing and is_capturing())


def _record_message(group: ServedGroup, request: Request, backend: str) -> None:
    me, arguments, observer = group.job.rank, request.arguments, group.job.communicators.observer
    tag = arguments["tag"] if backend == "cpu" else 0  # NCCL ignores it

    def sequence(sender: int, receiver: int) -> str:
        return f"{group.histories[backend].name}-from{sender}-to{receiver}-tag{tag}"

    position = arguments.get("dst", arguments.get("src"))
    if position is None:
        for sender in group.ranks:
            observer.accept_any_number(sequence(sender, me))
    elif 0 <= position < len(group.ranks) and (peer := group.ranks[position]) != me:
        pair = (me, peer) if "dst" in arguments else (peer, me)
        call = _new_call(group, resolve(pair, group.name, me), request, group.timeout(request, backend))
        call.envelope = Envelope("send" if "dst" in arguments else "recv", peer, tag)
        observer.add_message(sequence(*pair), call)


def _new_call(group: ServedGroup, members: ResolvedGroup, request: Request, timeout: float) -> Call:
    signature, fields, leaves = _describe(group, members, request)
    outermost = sys._getframe(3 if request.is_from_python else 2)  # of ours. Each frame that is looked at costs time
    site, now = site_of(outermost.f_back, or_main_thread=True), monotonic()
    call = Call(signature, fields, members, site, now, timeout, leaves)
    call.state, call.generation, call.began, call.ended = "completed", STOCK, now, now
    if not request.is_async:
        call.waiter = get_ident()  # on a GPU it is the stream that waits
        call.awaited_by, call.awaited = waiting_thread(), now
    elif request.is_from_python:
        caller.on_wait = partial(group.job.communicators.observer.note_wait, call)
    elif is_called_by_ddp():
        once_backward_ends(partial(group.job.communicators.observer.note_wait, call))
    else:  # a functional collective, whose result is soon needed
        call.awaited_by, call.awaited = waiting_thread(), now
    return call


def _describe(group: ServedGroup, members: ResolvedGroup, request: Request) -> _Description:
    kind = request.kind
    tensors = request.inputs if kind.agreed == "inputs" else request.outputs or request.inputs
    root = request.arguments.get("root_rank")
    key = (members, kind, request.op, root, *map(_dtype_and_shape, tensors))
    if known := _descriptions.get(key):
        return known

    leaves = [] if kind.name == "barrier" else [*map(spec, tensors)]
    specs = [("cpu", dtype, shape) for _, dtype, shape in leaves]  # the members need not agree on the device
    fields: dict[str, str] = {}
    if specs and kind.agreed == "dtype":
        fields["value"] = specs[0][1]
    elif specs and kind.is_by_member and not kind.is_coalesced:  # as the form that takes one tensor for all members
        fields["value"] = describe_counts([(*specs[0][:2], torch.Size([sum(each.numel() for each in tensors)]))])
    elif kind.agreed:
        fields["value"] = describe_counts(specs)
    if request.op:
        fields["op"] = _OPS.get(request.op, request.op.lower())
    if root is not None and 0 <= root < len(group.ranks) and (named := request.root(group.ranks)):
        fields[named[0]] = str(named[1])
    agreed = tuple(fields.items())
    described = _Description(new_signature(kind.name, members, agreed), agreed, Leaves.of(leaves))
    return _descriptions.put(key, described, 200 * len(specs))
