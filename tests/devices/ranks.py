"""Setting up a rank for `pytest --device`: the tensors that a test makes are then on that device.

So the tests that are written for the CPU serve unchanged.
"""

import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from rankgroup._call_site import PACKAGE
from rankgroup.torch import nccl

_FACTORIES = {*_device_constructors(), torch.randint, torch.randperm}


class OnDevice(TorchFunctionMode):
    """Unlike a default device, it gives the same random numbers as the CPU, and leaves the library's tensors alone."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.Tensor.numpy and _is_called_by_test():
            return arguments[0].cpu().numpy()
        if function not in _FACTORIES or options.get("device") is not None or not _is_called_by_test():
            return function(*arguments, **options)
        made = function(*arguments, **options)
        return made.detach().to(self.kind).requires_grad_() if made.requires_grad else made.to(self.kind)


def _is_called_by_test():
    return not sys._getframe(2).f_code.co_filename.startswith((PACKAGE, __file__.replace("ranks.py", "fake")))


def install(kind):
    if kind == "fake":
        from . import fake, fake_nccl

        fake.install()
        fake_nccl.install()
    elif torch.cuda.device_count() < 4:
        nccl.allow_sharing_gpus()
    OnDevice(kind).__enter__()
