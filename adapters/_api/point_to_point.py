"""Messages from one rank to another. Only those two take part, and they need no group.

`src` and `dst` are world ranks. Messages with the same sender, receiver and `tag` (0 to 32767) arrive in order.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from .._base.errors import name_the_call
from .._base.waiting import Timeout, to_seconds
from .._job import current
from .._job.job import Job
from .._lanes.lane import Call, Stream
from .._lanes.work import Sequel, Work
from .._operations.arguments import read_peer, read_tag
from .._operations.messages import Receive, Send
from .._operations.operation import Operation


def send(value: Any, dst: int, *, tag: int = 0, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """Send any value, and return once `dst` has received it. A send to oneself keeps a copy, and returns at once.

    A bad rank, tag or value raises before anything leaves, and later calls are not affected.

        send({"x": torch.ones(3), "step": 7}, dst=1)
    """
    job = current.job()
    outgoing = _prepare(job, "send", "send", dst, tag, timeout, value)
    return (job.lanes.start if async_op else job.lanes.run)(*outgoing)


def recv(src: int, *, tag: int = 0, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """The next value that `src` sends here with this tag. Its tensors are leaves, with the sender's `requires_grad`.

    recv(src=0)    # {"x": tensor([1., 1., 1.]), "step": 7} on rank 1
    """
    job = current.job()
    incoming = _prepare(job, "recv", "recv", src, tag, timeout)
    return (job.lanes.start if async_op else job.lanes.run)(*incoming)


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
    job = current.job()
    halves = [] if dst is None else [_prepare(job, "send_recv", "send", dst, tag, timeout, value)]
    halves += [] if src is None else [_prepare(job, "send_recv", "recv", src, tag, timeout)]
    if async_op:
        return Sequel([job.lanes.start(*half) for half in halves], lambda *results: results[-1] if results else None)
    sending = [job.lanes.start(*half) for half in halves[:-1]]
    result = job.lanes.run(*halves[-1]) if halves else None
    for work in sending:
        work.wait()
    return result


def start_message(context: str, end: Literal["send", "recv"], peer: int, tag: int, value: Any = None) -> Work[Any]:
    """For a `ProcessGroup`, whose messages must not meet another's."""
    job = current.job()
    stream, call, task = _prepare(job, end, end, peer, tag, None, value)
    call.stream = stream._replace(context=context)
    return job.lanes.start(call.stream, call, task)


class _Half(NamedTuple):
    stream: Stream
    call: Call
    task: Operation


def _prepare(
    job: Job, name: str, end: Literal["send", "recv"], peer: Any, tag: Any, timeout: Timeout | None, value: Any = None
) -> _Half:
    task: Operation
    try:
        job.require_own_process()
        seconds = None if timeout is None else to_seconds(timeout)
        if end == "send":
            stream = Stream(end, job.rank, read_peer(peer, "dst", job.size), read_tag(tag))
            task = Send(value, stream, allow_pickle=job.settings.allow_pickle)
        else:
            stream = Stream(end, read_peer(peer, "src", job.size), job.rank, read_tag(tag))
            task = Receive(stream, allow_pickle=job.settings.allow_pickle)
    except Exception as refusal:
        name_the_call(refusal, name)
        raise
    call = job.call(end, stream.ranks, seconds).describe({"tag": str(stream.tag)}, task.leaves, task.leaf_count)
    call.stream = stream
    return _Half(stream, call, task)
