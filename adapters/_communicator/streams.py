"""The device and the stream on which a call runs.

A call that runs on its caller's thread uses the caller's stream, like any other operation. A queued or async call
uses its queue's stream, so that it can overlap with what the caller computes next. Events order the two streams, and
the CPU waits for neither.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._transport import devices
from ..torch.private import has_used_device

# A transfer's kernel should start as soon as it can, since the peers' kernels wait for it.
_HIGH_PRIORITY = -1


def current_device(local_rank: int) -> torch.device:
    """The accelerator that this thread has selected, or else the one for its local rank.

    Every thread starts on device 0, so that counts as selected only if the process has selected or used it.
    """
    default, module = devices.by_local_rank(local_rank), devices.running_module()
    if module is None:
        return default
    selected = torch.device(default.type, module.current_device())
    return selected if selected.index or selected == default or has_used_device(selected) else default


def on_accelerator(leaves: Iterable[object]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]


class QueueStreams(dict[torch.device, Any]):
    """One queue's stream on each device."""

    def __init__(self) -> None:
        # For each device, the event at the end of the latest queued call, unless the program has waited for it.
        self.unawaited: dict[torch.device, Any] = {}

    def __missing__(self, device: torch.device) -> Any:
        return self.setdefault(device, torch.get_device_module(device).Stream(device, priority=_HIGH_PRIORITY))

    def precede(self, arguments: Iterable[torch.Tensor]) -> None:
        """Order the queued calls before one on the caller's stream, which must see what they wrote in place."""
        for device in {each.device for each in arguments}:
            if self.unawaited.pop(device, None):
                torch.get_device_module(device).current_stream(device).wait_stream(self[device])


class CallStreams:
    """One call's use of its queue's streams. It is made on the caller's thread, when the call is."""

    def __init__(self, streams: QueueStreams, arguments: Sequence[torch.Tensor], own_device: torch.device) -> None:
        self._streams, self._device, self._module = streams, own_device, torch.get_device_module(own_device)
        used = [*{each.device for each in arguments} - {own_device}, own_device]
        self._called = {device: self._module.current_stream(device).record_event() for device in used}
        self._ended: dict[torch.device, Any] = {}
        self._results: Sequence[torch.Tensor] = ()
        self.protect(arguments)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make the caller's device current, and the queue's streams. Selecting a stream also selects its device."""
        with ExitStack() as stack:
            stack.enter_context(self._module.device(self._device))  # first, or leaving would put a context on GPU 0
            for device, called in self._called.items():
                self._streams[device].wait_event(called)
                stack.enter_context(self._module.stream(self._streams[device]))
            yield

    def protect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Keep the allocator from reusing these tensors' memory while the queue's stream may still be using it."""
        for tensor in tensors:
            _record_stream(tensor, self._streams[tensor.device])

    def end(self, results: Sequence[torch.Tensor]) -> None:
        self._results = results
        self._ended = {device: self._streams[device].record_event() for device in self._called}
        self._streams.unawaited.update(self._ended)

    def join(self) -> None:
        """Order the call before whatever this thread's current streams do next."""
        for device, ended in self._ended.items():
            if (current := self._module.current_stream(device)) != self._streams[device]:
                current.wait_event(ended)
                if self._streams.unawaited.get(device) is ended:
                    self._streams.unawaited.pop(device, None)
        for tensor in self._results:
            _record_stream(tensor, self._module.current_stream(tensor.device))


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if tensor.is_conj() or tensor.is_neg():  # torch would record it on a resolved copy
        tensor = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    tensor.record_stream(stream)
