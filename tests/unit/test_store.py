"""The queues that carry orders, on torch's real store."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from rankgroup import _network
from rankgroup._membership.store import await_all, enqueue
from rankgroup.torch import store

from ..resources import heap


@pytest.fixture
def clients():
    host = store.serve(_network.listen(_network.LOOPBACK))
    both = host, store.connect(_network.LOOPBACK, host.port, 20)
    for each in both:
        each.set_timeout(timedelta(seconds=20))  # so that a lost entry fails the test
    return both


def test_entries_that_arrive_together_come_out_in_order(clients):
    writer, reader = clients
    for number in range(5):
        enqueue(writer, "queue", str(number))
    assert await_all(reader, "queue") == ["0", "1", "2", "3", "4"]


def test_waiting_for_entries_leaves_nothing_with_the_host(clients):
    ours, theirs = clients
    rounds, sizes = (100, 3000), []

    def echo():
        for _ in range(sum(rounds)):
            enqueue(theirs, "back", *await_all(theirs, "there"))
        await_all(theirs, "there")

    with ThreadPoolExecutor(1) as pool:
        echoing = pool.submit(echo)
        for times in rounds:
            for number in range(times):
                enqueue(ours, "there", str(number))
                assert await_all(ours, "back") == [str(number)]
            sizes.append(heap())
        enqueue(ours, "there", "end")
        echoing.result()
    assert sizes[1] - sizes[0] < 24_000  # blocking pops would leave 8 bytes each, and there are 6,000
