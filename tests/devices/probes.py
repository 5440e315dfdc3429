"""Watching what a rank asks of its device, whether that is the fake accelerator or a GPU."""

import contextlib
import os
import threading
import warnings
from typing import NamedTuple
from unittest import mock

import torch

from rankgroup.torch.nccl import NcclTransport

from . import fake

IS_FAKE = os.environ.get("TEST_DEVICE") == "fake"


class Launch(NamedTuple):
    name: str
    transport: NcclTransport
    stream: object
    thread: threading.Thread


def module():
    return torch.get_device_module()


@contextlib.contextmanager
def recorded_launches():
    launches, open_engine = [], NcclTransport._open

    class Recorder:
        def __init__(self, transport):
            self.transport = transport

        def __getattr__(self, name):
            launches.append(Launch(name, self.transport, module().current_stream(), threading.current_thread()))
            return getattr(open_engine(self.transport), name)

    with mock.patch.object(NcclTransport, "_open", lambda transport: Recorder(transport)):
        yield launches


@contextlib.contextmanager
def never_waiting_for_the_device():
    """Fails if the host copies to or from the device, or reads a number from it."""
    if IS_FAKE:
        fake.copies_to_host.clear()
        fake.copies_from_host.clear()
        yield
        assert (fake.copies_to_host, fake.copies_from_host) == ([], [])
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_stream_busy():
    """So that a stream that does not wait for this one runs too early. The fake accelerator notices that by itself."""
    if not IS_FAKE:
        torch.cuda._sleep(10**8)
