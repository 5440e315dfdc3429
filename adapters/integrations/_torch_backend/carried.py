"""The route on which rankgroup checks a call and moves its data: that of CPU tensors."""

import sys

from ..._api.collective_plans import Unplanned
from ..._api.dispatch import CallBuilder
from ..._api.point_to_point import start_message
from ..._api.repeated_collectives import Planned, find
from ..._call_site import site_of
from ..._communicator import work as core
from ..._communicator.operation import Operation
from ..._errors import PeerTimeoutError
from .any_source import AnySource
from .interrupts import DeferredInterrupt, finish, may_run_a_handler
from .operations import data_of, op_of, operation_for
from .request import KINDS, Request
from .served_group import ServedGroup
from .work import Work, as_runtime_error

_NAMES = frozenset(kind.name for kind in KINDS.values())


def can_carry(request: Request) -> bool:
    kind = request.kind
    is_on_one_device = kind.is_coalesced or min(len(request.outputs), len(request.inputs)) <= 1
    is_op_known = request.op is not None and (request.op != "PREMUL_SUM" or request.factor is not None)
    return kind.name in _NAMES and is_on_one_device and is_op_known


def carry(group: ServedGroup, request: Request, device: str) -> Work:
    timeout = group.timeout(request, device)
    try:
        work = _message(group, request, timeout) if request.is_message else _collective(group, request, device, timeout)
    except PeerTimeoutError as error:
        raise as_runtime_error(error) from error.__cause__
    if group.coalesced is not None:
        group.coalesced.append(work)
    return work


def _message(group: ServedGroup, request: Request, timeout: float) -> Work:
    arguments, tensors, context = request.arguments, data_of(request.outputs), group.name
    tag, peer = arguments["tag"], arguments.get("dst", arguments.get("src"))
    if peer is None:
        if tag not in group.any_sources:
            group.any_sources[tag] = AnySource(context, group.ranks, group.job.rank, tag)
        return group.any_sources[tag].receive(tensors, timeout)
    if not 0 <= peer < len(group.ranks):
        raise ValueError(f"{request.kind.name}: the peer must be a rank from 0 to {len(group.ranks) - 1}, got {peer}")
    if "dst" in arguments:
        return Work((), start_message(context, "send", tensors, group.ranks[peer], tag, timeout))
    work = Work(request.outputs, start_message(context, "recv", tensors, group.ranks[peer], tag, timeout))
    work.source = peer
    return work


def _collective(group: ServedGroup, request: Request, device: str, timeout: float) -> Work:
    name, callbacks = request.kind.name, group.callbacks
    results = () if name == "barrier" else request.outputs  # its tensor only names the device
    if device != "cpu":  # it has to be made on this thread's stream
        callbacks.await_turn()
    is_held_back = callbacks.holds_calls_back
    is_foreign = callbacks.is_in_another_groups_callback
    is_async = request.is_async and "wait_all_ranks" not in request.arguments
    # A signal handler's call cannot run until the call that it has interrupted ends, which needs another thread.
    is_queued = (is_async or may_run_a_handler()) and not (is_held_back or callbacks.is_running_here)

    def build() -> tuple[CallBuilder, Operation]:
        op, root = op_of(request), request.root(group.ranks)
        resolved = group.job.resolve(group.ranks, group.context)
        with CallBuilder(name, resolved, timeout, is_queued, op=op, root=root, is_in_place=name[-1] == "_") as call:
            operation = operation_for(request, call)
        if is_foreign:
            operation.fields += (("made from", "a callback of another group's future"),)
        return call, operation

    repeat = None if is_held_back or is_foreign else _find_repeat(group, request, timeout)
    if is_held_back or is_queued:
        call, operation = build()
        site = site_of(sys._getframe(), or_main_thread=True)
        ours = (
            core.Work(callbacks.submit(lambda: call.run(operation, site), site))
            if is_held_back
            else call.run(operation, site, repeat)
        )
        if is_async:
            return Work(results, ours, callbacks)
        finish(ours)
    else:
        with DeferredInterrupt():
            if not (type(repeat) is Planned and repeat.run(lambda _: build()[1])):
                call, operation = build()
                call.run(operation, repeat=repeat)
    return Work(results, callbacks=callbacks)


def _find_repeat(group: ServedGroup, request: Request, timeout: float) -> Planned | Unplanned | None:
    given, inputs = request.arguments.get, None if request.inputs is request.outputs else request.inputs
    others = (request.op, request.factor, given("root_rank"), given("input_split_sizes"), given("output_split_sizes"))
    return find(group.job, ((request.outputs, inputs), group.name, *request.kind, timeout, others))
