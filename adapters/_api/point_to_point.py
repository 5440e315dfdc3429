"""Messages from one rank to another. Only those two take part, and they need no group.

`src` and `dst` are world ranks. Messages with the same sender, receiver and `tag` (0 to 32767) arrive in order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from .._arguments import read_flag
from .._collectives import transforms
from .._collectives.arguments import read_peer, read_tag
from .._collectives.point_to_point import Receive, Send
from .._communicator.any_source import Senders
from .._communicator.call import Call, Direction, Envelope
from .._communicator.creation import discard_later
from .._communicator.message_queue import MessageQueue
from .._communicator.operation import Operation
from .._communicator.ranks import ResolvedGroup, resolve
from .._communicator.work import JointWork, Work, failed, ignore_error
from .._errors import Error, name_the_call
from .._signals import reraise_if_from_handler
from .._transport.buffers import Parts
from .._transport.link import TAGS
from .._values.move import ReceiveValue, SendValue
from .._waiting import Timeout, to_seconds
from . import current
from .job import Job
from .repeated_messages import RepeatedReceive, RepeatedSend

T = TypeVar("T")


def send(value: Any, dst: int, *, tag: int = 0, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """Send any value, and return once `dst` has received it. A send to oneself keeps a copy, and returns at once.

    It waits at any size, so that a program that works with small messages cannot start to deadlock with large ones.
    A bad rank, tag or value raises before anything leaves, and later calls are not affected.

        send({"x": torch.ones(3), "step": 7}, dst=1)
    """
    job = current.job()
    repeat = RepeatedSend.find(job, value, "send", dst, tag, timeout)
    if async_op is False and repeat.run():
        return None
    outgoing = _prepare(job, "send", "send", dst, tag, timeout, value)
    if read_flag(async_op, "async_op"):
        return outgoing.start()
    outgoing.run()
    repeat.learn(outgoing.queue, outgoing.call, value)
    return None


def recv(src: int, *, tag: int = 0, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """The next value that `src` sends here with this tag. Its tensors are leaves, with the sender's `requires_grad`.

    recv(src=0)    # {"x": tensor([1., 1., 1.]), "step": 7} on rank 1
    """
    job = current.job()
    repeat = RepeatedReceive.find(job, None, "recv", src, tag, timeout)
    if async_op is False and repeat.run():
        return repeat.result
    incoming = _prepare(job, "recv", "recv", src, tag, timeout)
    if read_flag(async_op, "async_op"):
        return incoming.start()
    result = incoming.run()
    repeat.learn(incoming.queue, incoming.call, result)
    return result


def send_recv(
    value: Any,
    dst: int | None,
    src: int | None,
    *,
    tag: int = 0,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """`send` and `recv` at once, so that a ring of them cannot deadlock. It ends when both have.

    With `dst=None` it sends nothing. With `src=None` it receives nothing, and returns None.

        send_recv(rank(), dst=(rank() + 1) % 3, src=(rank() - 1) % 3)    # 2, 0 and 1 on ranks 0, 1 and 2
    """
    job, is_async = current.job(), async_op is not False and read_flag(async_op, "async_op")
    sending = RepeatedSend.find(job, value, "send", dst, tag, timeout)
    receiving = RepeatedReceive.find(job, None, "recv", src, tag, timeout)

    def prepare_send() -> _Prepared:
        return _prepare(job, "send_recv", "send", dst, tag, timeout, value)

    if sending.plan and receiving.plan and not is_async:
        receiving.meanwhile = half = _SendDuringRecv(lambda: None if sending.run() else prepare_send().begin())
        if half.around(receiving.run):
            return receiving.result

    halves = [] if dst is None else [prepare_send()]
    halves += [] if src is None else [_prepare(job, "send_recv", "recv", src, tag, timeout)]
    if is_async or not halves:
        work = JointWork([half.start() for half in halves])
        return work if is_async else None
    result = halves[0].run() if len(halves) == 1 else _send_and_receive(*halves)
    if dst is not None:
        sending.learn(halves[0].queue, halves[0].call, value)
    if src is not None:
        receiving.learn(halves[-1].queue, halves[-1].call, result)
    return result


def start_message(
    context: str, direction: Direction, parts: Parts, peer: int, tag: int, timeout: float | None
) -> Work[Any]:
    """An async send or recv of a `ProcessGroup`'s tensors. Its messages match only those with the same `context`."""
    job = current.job()
    job.require_own_process()
    context, tag = _with_any_tag(context, tag)
    operation = Send(parts, read_tag(tag)) if direction == "send" else Receive(parts, read_tag(tag))
    return _address(job, Envelope(direction, peer, tag, context), operation, timeout).start()


def senders_among(context: str, peers: Sequence[int], tag: int) -> Senders:
    """For finding one of `peers` that has started such a message to this rank."""
    job, (context, tag) = current.job(), _with_any_tag(context, tag)
    pairs = [_pair((peer, job.rank), context, job) for peer in peers]
    return job.communicators.senders(pairs, Envelope("recv", -1, read_tag(tag), context))


def free_pairs_later(job: Job, context: str) -> None:
    """Release what `start_message` has connected for that context."""
    for communicator in job.communicators.current():
        if communicator.id.context.partition("-tags")[0] == f"pair-in-{context}":
            discard_later(communicator)


def _with_any_tag(context: str, tag: int) -> tuple[str, int]:
    """torch's tags have 31 bits, so each further range of ours gets a context of its own."""
    higher, tag = divmod(tag, len(TAGS)) if tag > 0 else (0, tag)
    return f"{context}-tags{higher}" if higher else context, tag


def _pair(sender_first: tuple[int, ...], context: str, job: Job) -> ResolvedGroup:
    return resolve(sender_first, f"pair-in-{context}" if context else "pair", job.rank)


class _Prepared(NamedTuple):
    queue: MessageQueue
    call: Call
    operation: Operation

    def run(self) -> Any:
        with transforms.suspended():
            return self.queue.run(self.call, self.operation)

    def begin(self) -> Work[Any] | None:
        """Run it if its peer is there, and else leave it to a worker."""
        work: Work[Any] | None = self.queue.run(self.call, self.operation, waits=False)
        return work

    def start(self) -> Work[Any]:
        with transforms.suspended():
            return self.queue.start(self.call, self.operation)


def _can_take_turns(outgoing: _Prepared, incoming: _Prepared) -> bool:
    """Whether one thread can do both: neither has to connect, and the send does not wait for the peer to read it."""
    assert isinstance(outgoing.operation, SendValue)
    queue = outgoing.queue
    return incoming.queue.buffered_bytes >= 0 and outgoing.operation.fits_in(
        queue.buffered_bytes, queue.communicator.limits
    )


def _send_and_receive(outgoing: _Prepared, incoming: _Prepared) -> Any:
    if _can_take_turns(outgoing, incoming):
        incoming.operation.meanwhile = half = _SendDuringRecv(outgoing.begin)
        return half.around(incoming.run)
    sending = outgoing.start()
    ignore_error(sending)  # it is waited for below, unless the recv raises first
    result = incoming.run()
    sending.wait()
    return result


class _SendDuringRecv(msgspec.Struct):
    """The `meanwhile` of a recv. Handing the send to another thread would take longer than the transfer."""

    _begin: Callable[[], Work[Any] | None] | None
    _work: Work[Any] | None = None

    def __call__(self) -> None:
        begin, self._begin = self._begin, None
        try:
            self._work = begin() if begin else self._work
        except Exception as error:  # it must not stop the recv, as it would not from another thread
            reraise_if_from_handler(error)
            self._work = failed(error)
        if self._work:
            ignore_error(self._work)

    def around(self, receive: Callable[[], T]) -> T:
        try:
            result = receive()
        except Error:
            self()
            raise
        if self._work:
            self._work.wait()
        return result


def _prepare(
    job: Job, name: str, direction: Direction, peer: Any, tag: Any, timeout: Timeout | None, value: Any = None
) -> _Prepared:
    allow_pickle = job.settings.allow_pickle
    operation: Operation
    try:
        job.require_own_process()
        seconds = None if timeout is None else to_seconds(timeout)
        peer = read_peer(peer, "dst" if direction == "send" else "src", job.size)
        tag = read_tag(tag)
        if direction == "send":
            operation = SendValue(value, tag, allow_pickle=allow_pickle)
        else:
            operation = ReceiveValue(tag, allow_pickle=allow_pickle)
    except Exception as error:
        reraise_if_from_handler(error)
        name_the_call(error, name)
        raise
    return _address(job, Envelope(direction, peer, tag), operation, seconds)


def _address(job: Job, envelope: Envelope, operation: Operation, seconds: float | None) -> _Prepared:
    direction, peer, _, context = envelope
    sender_first = (job.rank, peer) if direction == "send" else (peer, job.rank)
    pair = _pair((peer,) if peer == job.rank else sender_first, context, job)
    call = job.new_call(direction, pair, seconds, operation.fields, operation.leaves)
    call.envelope = envelope
    queue = job.communicators.queue_for(call)
    assert isinstance(queue, MessageQueue)
    return _Prepared(queue, call, operation)
