"""The route of accelerator data, which has streams of its own beside the host's, tested without a GPU."""

import pytest
import torch

import rankgroup as rg
from rankgroup._job import current
from rankgroup._operations.link import Link
from rankgroup._operations.opening import Opening
from rankgroup._values.parcel import Body, Parcel

from ..oracle import assert_same, noise, tiny_limits


class Exchange:
    def __init__(self, root):
        self.root = root

    def body(self, rank):
        sends = self.root in (None, rank)
        return Body(*([noise(rank + size, (size * (rank + 1) * sends,), torch.uint8)] for size in (7, 900)))

    def communicate(self, watch):
        link = Link(watch)
        self.expected = [self.body(rank) for rank in range(link.size)]
        self.sinks = [Body(*([torch.zeros_like(part[0])] for part in body)) for body in self.expected]
        self.sinks[link.me] = self.expected[link.me]
        Opening(link, [Parcel(b"", self.expected[link.me])] * link.size).deliver(self.sinks, self.root)

    def result(self):
        assert_same(self.sinks, self.expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("root", [None, 2])
def test_a_device_body_is_staged_through_the_host(root):
    job = current.job()
    with tiny_limits(chunk=2000):
        job.lanes.run(job.world, job.call("exchange", job.world).describe({}, (), 0), Exchange(root))
    assert rg.all_reduce(1) == 4
