"""A fake accelerator, "fake:0", for a CPU build of torch. It shows our logic, and nothing about a real GPU.

Its tensors live in host memory, behind addresses that crash a host that reads them. Its operations run at once, but
each belongs to a stream, and one that uses memory before that stream is ordered after its last user raises.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
import types
from collections import Counter

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_OFFSET = 1 << 56  # beyond any address that can be mapped
_DLPACK_EXTENSION_DEVICE = 12
_READS_ON_HOST = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_VIEWS = ["as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex", "unfold"]

copies_to_host = []  # the address of each destination; None where the host gets a number instead
copies_from_host = []  # the address of each source
protected = set()  # (address of a storage, stream id), from `record_stream`

_lock = threading.RLock()
_thread = threading.local()
_uses = {}  # by the address of a storage: {(stream id, whether it wrote): that stream's tick}
_seen_by_host = Counter()
_stream_ids = itertools.count()
_libraries = []


class RaceError(AssertionError):
    pass


class Event:
    def __init__(self, clock, launches):
        self.clock, self.launches = clock, launches

    def query(self):
        return all(launch.has_ended() for launch in self.launches)


class Stream(torch.Stream):
    """`clock` counts the operations of each stream that this one is ordered after."""

    def __new__(cls, device=None, priority=0):
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=next(_stream_ids), device_index=0, device_type=kind)

    def __init__(self, device=None, priority=0):
        self.clock, self.launches = Counter(), []

    def record_event(self):
        with _lock:
            self.launches = [launch for launch in self.launches if not launch.has_ended()]
            return Event(self.clock.copy(), self.launches.copy())

    def wait_event(self, event):
        with _lock:
            self.clock |= event.clock
            self.launches = [*{*self.launches, *event.launches}]

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        with _lock:
            _seen_by_host.update(self.clock - _seen_by_host)

    def use(self, reads=(), writes=()):
        """Count one operation. Raises unless it is ordered after those that it conflicts with."""
        with _lock:
            self.clock |= _seen_by_host
            self.clock[self.stream_id] += 1
            for tensors, is_write in ((reads, False), (writes, True)):
                for tensor in filter(is_fake, tensors):
                    uses = _uses.setdefault(address(tensor), {}) if tensor.numel() else {}
                    for (stream, wrote), tick in uses.items():
                        if (wrote or is_write) and self.clock[stream] < tick:
                            raise RaceError(
                                f"stream {self.stream_id} uses a tensor without waiting for stream {stream}"
                            )
                    uses[self.stream_id, is_write] = self.clock[self.stream_id]


def current_stream(device=None):
    return getattr(_thread, "stream", _default_stream())


@functools.cache
def _default_stream():
    return Stream()


@contextlib.contextmanager
def stream(selected):
    previous, _thread.stream = current_stream(), selected
    try:
        yield
    finally:
        _thread.stream = previous


def is_fake(value):
    return isinstance(value, torch.Tensor) and value.device.type == "fake"


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def on_host(value):
    """A CPU tensor on the same memory."""
    if not is_fake(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    size = value.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address(value) - _OFFSET, torch.device("cpu"), size)
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    view.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(view, value.is_conj())
    torch._C._set_neg(view, value.is_neg())
    return view


def _on_device(tensor):
    """Hand a new CPU tensor's memory to the device, by editing its DLPack description."""
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = tensor.clone() if tensor.storage_offset() else tensor
    as_ints = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")) if tensor.itemsize <= 8 else tensor
    capsule = torch.utils.dlpack.to_dlpack(as_ints)
    description = _capsule_pointer(capsule, b"dltensor")
    if tensor.numel():
        ctypes.c_uint64.from_address(description).value += _OFFSET
    ctypes.c_int32.from_address(description + 8).value = _DLPACK_EXTENSION_DEVICE
    result = torch._C._from_dlpack(capsule).view(tensor.dtype).detach()
    _uses.pop(address(result), None)
    return result


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _run_on_host(op, *arguments, **options):
    named = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | options
    written = [named.get(each.name) for each in op._schema.arguments if each.is_write]
    given = tree_leaves((arguments, options))
    if any(isinstance(each, torch.Tensor) and each.is_cpu and each.ndim for each in given) and "index" not in str(op):
        raise RuntimeError(f"{op} was given tensors on both the CPU and the accelerator")
    current_stream().use(given, tree_leaves(written))
    if op in _READS_ON_HOST:
        copies_to_host.append(None)
        current_stream().synchronize()
    twins = {id(each): on_host(each) for each in given}
    originals = {id(twins[id(each)]): each for each in given if is_fake(each)}

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        if (original := originals.get(id(result))) is None:
            current_stream().use(writes=[result := _on_device(result)])
        elif original.shape != result.shape:  # an `out` argument that the operation has resized
            torch._C._TensorBase.data.__set__(original, _on_device(result))
        return result if original is None else original

    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        arguments, options = tree_map(lambda each: twins[id(each)], (arguments, options))
        return tree_map(back, op(*map(_rewrapped, op._schema.arguments, arguments), **options))


def _rewrapped(declared, argument):
    """A number that torch has wrapped as a tensor reaches Python as a number again."""
    is_wrapped = isinstance(argument, int | float | complex) and str(declared.type) == "Tensor"
    return torch.from_numpy(np.array(argument)) if is_wrapped else argument


def _copy(source, destination, non_blocking=False):
    current_stream().use([source], [destination])
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        on_host(destination).copy_(on_host(source))
    if source.is_cpu or destination.is_cpu:
        copies_from_host.append(address(source)) if source.is_cpu else copies_to_host.append(address(destination))
        current_stream().synchronize()
    return destination


def _share_storage(tensor, storage):
    """As an empty view, since a longer one would have torch ask this device to resize the storage."""
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return aten.set_.source_Storage_storage_offset.redispatch(on_cpu, tensor, storage, 0, [0], [1])


def install():
    """It cannot be undone, and must come before anything asks torch for its accelerator."""
    module = types.SimpleNamespace(
        Stream=Stream,
        current_stream=current_stream,
        stream=stream,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda: current_stream().synchronize(),
        is_initialized=lambda: True,
        is_available=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        memory_reserved=lambda device: len(_uses),
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend("fake", module)
    _libraries.extend([every := torch.library.Library("_", "IMPL"), own := torch.library.Library("aten", "IMPL")])
    every.fallback(_run_on_host, "PrivateUse1")
    own.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # resolving such a view is itself a copy
        own.impl("_copy_from", torch.library.fallthrough_kernel, key)
    own.impl("record_stream", lambda tensor, used: protected.add((address(tensor), used.stream_id)), "PrivateUse1")
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    own.impl("set_.source_Storage", _share_storage, "PrivateUse1")
    for name in _VIEWS:  # these touch no elements
        own.impl(name, functools.partial(getattr(aten, name).default.redispatch, on_cpu), "PrivateUse1")
