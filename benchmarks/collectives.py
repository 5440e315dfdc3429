"""One large or small tensor, beside the backend's own call."""

import ctypes
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._transport import _native
from rankgroup._transport.shm_steps import Kind, Route, Step
from tests.internals import communicator_of

from . import bare
from .measuring import KIB, MIB, Action, Row, race, show_size

SIZES = [4, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]
OWN, COPY, ROUND_TRIP = "the backend's own", "a plain memory copy", "a round in the compiled code"


def all_reduce() -> Iterator[Row]:
    theirs = bare.calls().all_reduce_
    return _sweep("all_reduce_", lambda x: partial(rg.all_reduce_, x), theirs)


def fastest_rivals() -> Iterator[Row]:
    """mpi4py spends most of a small call on reading a tensor, and next to nothing on a NumPy array."""
    if rg.backend() == "mpi":
        theirs, as_array = bare.calls().all_reduce_, torch.Tensor.numpy
        yield from _sweep(
            "all_reduce_", lambda x: partial(rg.all_reduce_, x), theirs, "mpi4py on NumPy", given=as_array
        )
    elif rg.backend() == "torch":
        ours, x = dist.new_group(backend="rankgroup"), torch.zeros(1)
        rivals = {"the same on Gloo": partial(dist.all_reduce, x)}
        yield from race("`dist.all_reduce`, 4 B", partial(dist.all_reduce, x, group=ours), rivals)


def sweeps() -> Iterator[Row]:
    """The size is that of the largest tensor, but at least one element for each rank."""
    theirs, size = bare.calls(), rg.world_size()
    yield from _sweep("broadcast_", lambda x: partial(rg.broadcast_, x), theirs.broadcast_)
    yield from _sweep("all_gather", lambda x: partial(rg.all_gather, x), theirs.all_gather, share=size)
    yield from _sweep("reduce_scatter", lambda x: partial(rg.reduce_scatter, x), theirs.reduce_scatter, least=size)
    yield from _sweep("all_to_all", lambda x: partial(rg.all_to_all, x.chunk(size)), theirs.all_to_all, least=size)
    if theirs.send_recv:
        yield from _sweep("send_recv", lambda x: partial(rg.send_recv, x, *bare.neighbours()), theirs.send_recv)


def half_precision() -> Iterator[Row]:
    for size in SIZES:
        half, full = torch.zeros(size // 4, dtype=torch.bfloat16), torch.zeros(size // 4)
        rival = {"our float32 sum of as many elements": partial(rg.all_reduce_, full)}
        yield from race(f"bfloat16, {show_size(size)} of float32", partial(rg.all_reduce_, half), rival)


def limits() -> Iterator[Row]:
    """What no all-reduce through shared memory can beat. All ranks copy at once, as they do in a call."""
    for size in SIZES:
        x, y = torch.zeros(size // 4), torch.zeros(size // 4)
        rivals = {COPY: partial(ctypes.memmove, y.data_ptr(), x.data_ptr(), size)}
        yield from race(f"`all_reduce_`, {show_size(size)}", partial(rg.all_reduce_, x), rivals)
    if transport := communicator_of(range(rg.world_size())).connection.shared_memory:
        program = transport.compile([Step(Kind.MOVE, [Route()] * rg.world_size(), is_shared=True)], locate=None)
        rivals = {ROUND_TRIP: lambda: _native.Task(program, [], None).ready(60)}
        yield from race("`all_reduce_`, 4 B", partial(rg.all_reduce_, torch.zeros(1)), rivals)


def _sweep(
    name: str,
    ours: Callable[[torch.Tensor], Action],
    theirs: bare.Call,
    rival: str = OWN,
    *,
    share: int = 1,
    least: int = 1,
    given: bare.Call = lambda x: x,
) -> Iterator[Row]:
    rows = []
    for size in SIZES:
        x = torch.zeros(max(size // 4 // share, least))
        rows += race(f"`{name}`, {show_size(size)}", ours(x), {rival: partial(theirs, given(x))})
    means = (statistics.geometric_mean(column) for column in list(zip(*rows, strict=True))[2:])
    yield from [*rows, Row(f"`{name}`, geometric mean", rival, *means)]
    if name != "all_reduce_":  # the others never change their input, which a rival may keep in the receiver's cache
        x = torch.zeros(MIB // share)
        own, other = (partial(_after_writing, x, call) for call in (ours(x), partial(theirs, x)))
        yield from race(f"`{name}`, 4 MiB, with writing them first", own, {rival: other})


def _after_writing(x: torch.Tensor, call: Action) -> None:
    x.fill_(1)
    call()


def others() -> Iterator[Row]:
    theirs, x = bare.calls(), torch.zeros(16 * MIB // 4)
    parts = x.chunk(rg.world_size())
    for name, ours, rival in [
        ("broadcast_", lambda: rg.broadcast_(x), lambda: theirs.broadcast_(x)),
        (
            "broadcast",
            lambda: rg.broadcast(x),
            lambda: theirs.broadcast_(torch.empty_like(x) if rg.rank() else x.clone()),
        ),
        ("all_gather", lambda: rg.all_gather(parts[0]), lambda: theirs.all_gather(parts[0])),
        ("all_gather(dim=0)", lambda: rg.all_gather(parts[0], dim=0), lambda: theirs.all_gather(parts[0])),
        ("reduce_scatter", lambda: rg.reduce_scatter(x), lambda: theirs.reduce_scatter(x)),
        ("all_to_all", lambda: rg.all_to_all(parts), lambda: theirs.all_to_all(x)),
    ]:
        yield from race(f"`{name}`, 16 MiB", ours, {OWN: rival})
