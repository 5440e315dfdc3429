"""A stand-in for torch's ProcessGroupNCCL, on the fake accelerator. Real Gloo moves the bytes.

Like NCCL, it connects within its first collective, and runs on a stream of its own. A launch returns at once if
`hold` is in effect; otherwise, since the fake accelerator has no queue of kernels, only when its data has arrived.
"""

import os
import types
from datetime import timedelta

import torch
import torch.distributed as dist

from rankgroup._transport import buffers
from rankgroup.torch import nccl, private

from ..internals import polled
from . import fake

pinned = set()  # the addresses of the buffers that were asked for as pinned memory
held = set()  # the kernels that have been launched under `hold`
hold = False  # whether kernels do nothing and never end, as if a peer were absent


class Kernel:
    def __init__(self, engine):
        self.engine, self.has_failed = engine, False

    def has_ended(self):
        return self not in held or self.engine.is_aborted

    def outcome(self):
        return types.SimpleNamespace(
            done=lambda: self.has_failed or self.has_ended(), value=lambda: 2 * self.has_failed
        )


class Engine:
    def __init__(self, store, ranks, rank, name, timeout):
        self._arguments = (store, ranks.index(rank), len(ranks), timedelta(seconds=60))
        self._gloo, self._stream, self.is_aborted = None, fake.Stream(), False

    def allreduce(self, tensors, options):
        return self._launch(tensors, tensors, lambda inputs, _: self._gloo.allreduce(inputs, options).wait())

    def broadcast(self, tensors, options):
        is_root = options.rootRank == self._arguments[1]
        return self._launch(
            tensors, [] if is_root else tensors, lambda inputs, _: self._gloo.broadcast(inputs, options).wait()
        )

    def alltoall(self, outputs, inputs, options):
        def run(sends, receives):
            sizes = [len(each) for each in receives], [len(each) for each in sends]
            inbox = torch.cat(receives)
            self._gloo.alltoall_base(inbox, torch.cat(sends), *sizes, options).wait()
            for receive, part in zip(receives, inbox.split(sizes[0]), strict=True):
                receive.copy_(part)

        return self._launch(inputs, outputs, run)

    def _allgather_base(self, whole, own, options=None):
        def run(sends, receives):
            self._gloo.allgather([list(receives[0].chunk(self._arguments[2]))], [sends[0].clone()]).wait()

        return self._launch([own], [whole], run)

    def _reduce_scatter_base(self, part, whole, options):
        def run(sends, receives):
            self._gloo.allreduce([total := sends[0].clone()]).wait()
            receives[0].copy_(total.chunk(self._arguments[2])[self._arguments[1]])

        return self._launch([whole], [part], run)

    def abort(self):
        """Like NCCL's, it returns only once no kernel is stuck, on any communicator."""
        self.is_aborted = True
        polled(lambda: all(kernel.has_ended() for kernel in held.copy()))(60)

    def shutdown(self):
        self._gloo = None

    def _launch(self, inputs, outputs, run):
        assert all(fake.is_fake(each) and each.is_contiguous() for each in (*inputs, *outputs))
        assert not self.is_aborted
        self._gloo = self._gloo or dist.ProcessGroupGloo(*self._arguments)
        self._stream.wait_stream(fake.current_stream())
        self._stream.use(inputs, outputs)
        self._stream.launches.append(kernel := Kernel(self))
        if hold:
            held.add(kernel)
        else:
            with torch._C.DisableTorchFunction(), torch.inference_mode():
                run([*map(fake.on_host, inputs)], [*map(fake.on_host, outputs)])
        ended = self._stream.record_event()
        return types.SimpleNamespace(
            wait=lambda: fake.current_stream().wait_event(ended),
            get_future_result=kernel.outcome,
        )


def _pinned(size):
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    pinned.add(fake.address(buffer))
    return buffer


def install():
    private.nccl, nccl.identity_of, buffers._pinned = Engine, lambda gpu: str(os.getpid()), _pinned
