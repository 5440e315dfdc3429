"""The kernels that see every call on a `ProcessGroup`, from Python or from C++, and choose its route."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._call_site import Site, site_of, warn_user
from ..._errors import GroupBrokenError
from ..._transport.devices import running_module
from ...torch import private
from ...torch.backend import served_groups
from . import callbacks, carried, observed
from .request import Request, reader_for
from .served_group import ServedGroup
from .work import Work

_warned_of_aliases: set[Site] = set()


def install() -> None:
    """Once, for the first group that rankgroup serves. From then on, other groups' calls pass through unchanged."""
    private.intercept_calls(_kernel_for)
    callbacks.watch_futures()
    for name, wrapper in zip(private.COALESCING_METHODS, (_start_coalescing, _end_coalescing), strict=True):
        private.wrap_method(dist.ProcessGroup, name, wrapper)
    private.wrap_method(dist.ProcessGroup, "set_timeout", _set_timeout)


def _kernel_for(schema: Any, pass_on: private.Kernel) -> private.Kernel:
    read, results = reader_for(schema), len(schema.returns)
    position = [each.name for each in schema.arguments].index("process_group")

    def kernel(keys: Any, *arguments: Any) -> Any:
        group: ServedGroup | None = served_groups.get(private.unbox_group(arguments[position]))
        if group is None or (group.is_destroyed and "cpu" in group.stock_devices):
            return pass_on(keys, *arguments)
        request = read(arguments)
        tensors = request.inputs or request.outputs
        device = "meta" if not tensors else "cpu" if tensors[0].is_cpu else tensors[0].device.type
        if device == "meta":  # there is no data to move
            return pass_on(keys, *arguments)
        if group.is_destroyed or group.barrier_awaits_gpu or request.kind.is_by_member:
            _prepare(group, request, device)
        if device in group.observed_devices:
            return observed.observe(group, request, device, pass_on, keys, arguments)
        if not carried.can_carry(request):
            _check_for_stock_backend(group, request, device)
            return pass_on(keys, *arguments)
        work = carried.carry(group, request, device).for_dispatcher(request)
        return (arguments[0], work) if results == 2 else work if results else None

    return kernel


def _prepare(group: ServedGroup, request: Request, device: str) -> None:
    if group.is_destroyed:
        raise GroupBrokenError("this ProcessGroup has been destroyed; create it again, and whatever uses it")
    if len(request.outputs) > 1 and request.kind.is_by_member:
        _warn_of_aliases(request)
    if group.barrier_awaits_gpu and request.kind.name == "barrier" and device == "cpu" and (gpu := running_module()):
        gpu.current_stream().synchronize()  # as NCCL's does. torch sends a barrier to the CPU if the group has both


def _warn_of_aliases(request: Request) -> None:
    addresses = [each.data_ptr() for each in request.outputs if each.layout is torch.strided and each.numel()]
    if len(set(addresses)) < len(addresses) and (site := site_of(sys._getframe())) not in _warned_of_aliases:
        _warned_of_aliases.add(site)
        warn_user(
            f"{request.kind.name}: some outputs are the same memory, as in [tensor] * n, so they will all hold one "
            "member's value. Pass a separate tensor for each member."
        )


def _check_for_stock_backend(group: ServedGroup, request: Request, device: str) -> None:
    if device not in group.stock_devices:
        raise NotImplementedError(
            f"{request.kind.name}: this form of the call needs a backend of torch's for {device} tensors, and this "
            "group has none. Make one with dist.new_group."
        )
    group.callbacks.await_turn()
    observed.check(group, request, group.backend_of[device])


def _carrying(torchs: dist.ProcessGroup, device: torch.device) -> ServedGroup | None:
    group: ServedGroup | None = served_groups.get(torchs)
    return group if group and torch.device(device).type not in group.observed_devices else None


def _start_coalescing(original: Callable[..., None], torchs: dist.ProcessGroup, device: torch.device) -> None:
    """torch asks the backend directly, which knows nothing of the calls that are carried."""
    if group := _carrying(torchs, device):
        group.coalesced = []
    else:
        original(torchs, device)


def _end_coalescing(original: Callable[..., Any], torchs: dist.ProcessGroup, device: torch.device) -> Any:
    if (group := _carrying(torchs, device)) is None:
        return original(torchs, device)
    works, group.coalesced = group.coalesced or [], None
    return Work.joining(works)


def _set_timeout(original: Callable[..., None], torchs: dist.ProcessGroup, timeout: timedelta) -> None:
    """A group of `as_process_group` has no backend for the CPU that could keep it."""
    group: ServedGroup | None = served_groups.get(torchs)
    if group is None or "cpu" in group.stock_devices:
        original(torchs, timeout)
        return
    group.own_timeout = timeout.total_seconds()
    for device in group.stock_devices:
        private.set_timeout(private.engine_of(torchs, device), timeout)
