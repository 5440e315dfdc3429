"""The route of accelerator data, which has streams of its own beside the host's, tested without a GPU."""

import pytest
import torch

import rankgroup as rg
from rankgroup._operations.channel import Channel
from rankgroup._operations.handshake import Handshake
from rankgroup._runtime import current
from rankgroup._values.message import Message, Payload

from ..oracle import assert_same, noise, tiny_limits


class Exchange:
    def __init__(self, root):
        self.root = root

    def payload(self, rank):
        sends = self.root in (None, rank)
        return Payload(*([noise(rank + size, (size * (rank + 1) * sends,), torch.uint8)] for size in (7, 900)))

    def communicate(self, watchdog):
        channel = Channel(watchdog)
        self.expected = [self.payload(rank) for rank in range(channel.size)]
        self.sinks = [
            Payload(*([torch.zeros_like(part[0])] for part in (each.host, each.device))) for each in self.expected
        ]
        self.sinks[channel.position] = self.expected[channel.position]
        Handshake(channel, [Message(b"", self.expected[channel.position])] * channel.size).receive_payloads(
            self.sinks, self.root
        )

    def result(self):
        assert_same(*([(each.host, each.device) for each in side] for side in (self.sinks, self.expected)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("root", [None, 2])
def test_a_device_payload_is_staged_through_the_host(root):
    job = current.job()
    with tiny_limits(chunk=2000):
        call = job.new_call("exchange", job.resolve(None))
        job.communicators.queue_for(call).run(call, Exchange(root))
    assert rg.all_reduce(1) == 4
