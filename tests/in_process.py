"""Hundreds of ranks as threads of one process, on a backend and a store that count what each rank asks of them."""

import contextlib
import functools
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from unittest import mock

import torch

from rankgroup._api import current, startup
from rankgroup._api.settings import Settings
from rankgroup._communicator import watchdog
from rankgroup._membership import store
from rankgroup._membership.launcher import Launch
from rankgroup._transport.backend import Backend, Bootstrap, Connection, NativeGroup
from rankgroup._transport.interface import Transport

from .internals import polled

_here = threading.local()
_REDUCTIONS = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
_READS = {"check", "wait", "multi_get"}


class Post:
    """A queue for each group, sender and receiver."""

    def __init__(self):
        self._queues, self._lock = defaultdict(SimpleQueue), threading.Lock()

    def queue(self, *address):
        with self._lock:
            return self._queues[address]

    def take(self, wait, *address):
        taken = []

        def ready(seconds):
            with contextlib.suppress(Empty):
                taken.append(self.queue(*address).get(timeout=seconds))
            return bool(taken)

        wait(ready)
        return taken[0]


class CountingTransport(Transport):
    """A message counts at both ends. A collective of the backend counts as one, with this rank's buffer."""

    def __init__(self, post, spec, rank, tally):
        self._post, self._key, self._tally = post, spec.generation, tally
        self._me, self._size = spec.members.index(rank), len(spec.members)

    def exchange(self, messages, capacity, wait):
        peers = [peer for peer in range(self._size) if peer != self._me]
        for peer in peers:
            self._send(peer, self._counted(memoryview(bytearray(messages[peer]))))
        received = {peer: self._counted(self._receive(peer, wait)) for peer in peers}
        return [received.get(peer, memoryview(b"")) for peer in range(self._size)]

    def all_to_all(self, sends, receives, wait):
        for peer, message in enumerate(sends):
            if message.nbytes:
                self._send(peer, self._counted(message.clone()))
        for peer, place in enumerate(receives):
            if place.nbytes:
                place.copy_(self._counted(self._receive(peer, wait)))

    def broadcast(self, buffer, root, wait):
        self._spread(self._counted(buffer), root, wait)

    def all_reduce(self, buffer, op, wait):
        self._send(0, self._counted(buffer).clone())
        if self._me == 0:
            buffer.copy_(_REDUCTIONS[op](torch.stack([self._receive(peer, wait) for peer in range(self._size)]), 0))
        self._spread(buffer, 0, wait)

    def close(self, *, broken):
        pass

    def _spread(self, buffer, root, wait):
        if self._me == root:
            copy = buffer.clone()
            for peer in range(self._size):
                self._send(peer, copy)
        buffer.copy_(self._receive(root, wait))

    def _send(self, peer, message):
        self._post.queue(self._key, self._me, peer).put(message)

    def _receive(self, peer, wait):
        return self._post.take(wait, self._key, peer, self._me)

    def _counted(self, message):
        self._tally.update(messages=1, bytes=message.nbytes)
        return message


class CountingBackend(Backend):
    name = "torch"

    def __init__(self, post, rank, size, *_, **__):
        self._post, self._tally, self.rank, self.size = post, _here.tally, rank, size

    def start_world(self, name):
        pass

    def create_group(self, spec, seconds):
        return Connection(spec, CountingTransport(self._post, spec, self.rank, self._tally), NativeGroup())

    def close(self):
        pass


class CountingBootstrap(Bootstrap):
    """Each round counts as one collective of the backend."""

    def __init__(self, table, barrier, *_):
        self._table, self._barrier, self.rank, self.size = table, barrier, _here.rank, len(table)

    def all_gather(self, mine, wait):
        self._table[self.rank] = mine
        self._barrier.wait()
        shared = self._table.copy()
        self._barrier.wait()
        _here.tally.update(messages=1, bytes=sum(map(len, shared)))
        return shared

    def close(self, wait):
        pass


class Memory:
    """A store. torch's own in-memory one wakes every waiting thread at every write."""

    def __init__(self):
        self.lock = threading.Lock()
        self._values, self._appeared = {}, defaultdict(threading.Event)

    def set(self, key, value):
        assert value, "torch's server without libuv takes 200 ms to send an empty value"
        self._values[key] = value
        if key in self._appeared:
            self._appeared.pop(key).set()

    def add(self, key, amount):
        self.set(key, str(int(self._values.get(key, 0)) + amount))
        return int(self._values[key])

    def append(self, key, value):
        self.set(key, self._values.get(key, "") + value)

    def compare_set(self, key, expected, desired):
        if self._values.get(key, "") == expected:
            self.set(key, desired)
        return self._values.get(key, expected).encode()

    def check(self, keys):
        return all(key in self._values for key in keys)

    def wait(self, keys):
        """Returns what to wait for, once the lock is released."""
        return [self._appeared[key] for key in keys if key not in self._values]

    def multi_get(self, keys):
        return [self._values[key].encode() for key in keys]

    def delete_key(self, key):
        return self._values.pop(key, None) is not None


class CountingStore:
    def __init__(self, memory, tally):
        self._memory, self._tally = memory, tally

    def __getattr__(self, name):
        def operation(*arguments):
            changes_nothing = name in _READS or (name == "compare_set" and arguments[1] == arguments[2])
            self._tally["store reads" if changes_nothing else "store writes"] += 1
            with self._memory.lock:
                result = getattr(self._memory, name)(*arguments)
            return [event.wait() for event in result] if name == "wait" else result

        return operation


def run(size, program):
    """Call `program(count)` on each rank, after an `init`. Returns, by rank, what each `with count(name)` cost."""
    memory, post, barrier = Memory(), Post(), threading.Barrier(size, timeout=600)

    patience = (size / 512) ** 2

    def rank_main(rank):
        _here.rank, _here.tally, costs = rank, Counter(), {}

        @contextlib.contextmanager
        def count(name):
            barrier.wait()
            before = _here.tally.copy()
            yield
            costs[name] = _here.tally - before

        try:
            with count("init"):
                _here.job = startup.join("torch", Launch("torchrun", _here.rank, size), Settings(shared_memory=False))
            program(count)
        except BaseException:
            barrier.abort()
            raise
        _here.job.close(None)
        return costs

    def connector(function, *_):
        return functools.partial(CountingStore, memory, _here.tally)

    replacements = {
        "_open_bootstrap": functools.partial(CountingBootstrap, [b""] * size, threading.Barrier(size, timeout=600)),
        "store": SimpleNamespace(serve=lambda listener: listener.close(), connect=None),
        "partial": connector,
        "TorchBackend": functools.partial(CountingBackend, post),
    }
    with (
        mock.patch.multiple(startup, **replacements),
        mock.patch.multiple(current, job=lambda: _here.job, established=lambda: _here.job),
        # All the ranks share one interpreter, so they must poll less often than ranks with their own.
        mock.patch.multiple(store, polled=lambda test, **_: polled(lambda: time.sleep(patience) or test())),
        mock.patch.multiple(watchdog, _FIRST_PAUSE=100 * patience, _LONGEST_PAUSE=100 * patience),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(rank_main, range(size)))
